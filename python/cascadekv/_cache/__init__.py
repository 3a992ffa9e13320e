"""The forking KV cache: sequences (cache), page ids (ledger), memory (pool, scales), attention (step)."""

from .cache import KVCache

__all__ = ["KVCache"]
