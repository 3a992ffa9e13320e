"""An attention back end for vLLM, which `--attention-backend CUSTOM` selects.

vLLM calls `register` through its plug-in entry point, in each of its processes. The rest of this package is
imported only once the back end is selected.
"""

import importlib.metadata
from typing import Any

__all__ = ["register"]

#: The releases of vLLM that the back end was written for. Its interface changes between any two.
_RELEASES = ("0.26", "0.36")


def register() -> None:
    """Gives cascadekv vLLM's name `CUSTOM`, unless another plug-in has taken it."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # Such a vLLM has no way to select this back end, and must still start.
        return
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    version = importlib.metadata.version("vllm")
    release = ".".join(version.split(".")[:2])
    if release not in _RELEASES:
        raise ImportError(
            f"cascadekv.vllm supports vLLM {' and '.join(_RELEASES)}, but {version} is installed; install "
            "one of those, or select another attention back end"
        )
    from vllm.config import get_current_vllm_config_or_none

    # vLLM has one name for a plug-in, but wants another class for latent attention.
    config = get_current_vllm_config_or_none()
    if release != "0.26" and config and config.model_config and config.model_config.use_mla:
        from ._latent import CascadeKVLatentBackend

        return CascadeKVLatentBackend
    from ._backend import CascadeKVBackend

    return CascadeKVBackend
