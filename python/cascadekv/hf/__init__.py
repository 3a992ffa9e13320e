"""Generation and training with Hugging Face models, with each shared prefix computed, stored and read once.

A model or an option that cannot be computed exactly raises `ValueError`, which names it.
"""

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        "cascadekv.hf needs torch and transformers, which the package's hf extra installs"
    ) from error

from ._batching import Completion
from ._document import Document, prefill
from ._enable import disable, enable
from ._generate import generate
from ._logprobs import logprobs
from ._sampler import Sampler
from ._verify import verify

__all__ = [
    "Completion",
    "Document",
    "Sampler",
    "disable",
    "enable",
    "generate",
    "logprobs",
    "prefill",
    "verify",
]
