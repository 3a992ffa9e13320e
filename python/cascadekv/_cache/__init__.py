"""The forking KV cache: sequences (cache), page ids (ledger), memory (pool, scales), attention (step)."""

from .cache import KVCache, Sequence
from .step import Step

__all__ = ["KVCache", "Sequence", "Step"]
