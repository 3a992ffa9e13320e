"""The forking KV cache: sequences (cache), page ids (ledger), memory (pool) and attention (step)."""

from .cache import KVCache

__all__ = ["KVCache"]
