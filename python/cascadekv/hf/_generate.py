"""`generate`: prefill all but each row's last token, then let `model.generate` take over."""

from typing import Any

import torch

from .._cache import KVCache
from .._cache.cache import Sequence
from ..typing import DTypeLike, Scale
from ._bridge import Bridge
from ._model import Model
from ._options import Options
from ._prefill import prefill_rows


def generate(
    model: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    kv_dtype: DTypeLike | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    **options: Any,
) -> Any:
    """`model.generate`, with rows that begin alike, their samples and their beams sharing one prefix.

    Args:
        input_ids: `[rows, tokens]`, padded on the left.
        attention_mask: 1 for a token and 0 for padding. By default it is inferred as `model.generate` does.
        kv_dtype, k_scale, v_scale: Those of `KVCache`. "float8_e4m3fn" rounds keys and values to one byte.
        options: Those of `model.generate`.

    Returns:
        What `model.generate` returns. With `return_dict_in_generate`, the cache in it is None.
    """
    checked = Model("hf.generate", model)
    return generate_with(
        checked, checked.new_cache(kv_dtype, k_scale, v_scale), input_ids, attention_mask, options
    )


def generate_with(
    model: Model,
    store: KVCache,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None,
    given: dict[str, Any],
) -> Any:
    options = Options(model, given)
    tokens = host_tokens(model, "input_ids", input_ids)
    if tokens.ndim != 2 or tokens.numel() == 0:
        raise ValueError(
            f"{model.call}: input_ids has shape {list(tokens.shape)}, expected a non-empty [rows, tokens]"
        )
    is_real = _real_tokens(model.call, tokens, attention_mask, options)
    model.check_length(tokens.shape[1])
    bridge = Bridge(model, store)
    with bridge.running():
        rows = [row[keep][:-1] for row, keep in zip(tokens, is_real, strict=True)]
        sequences = prefill_rows(bridge, bridge.store.create(), rows, options.chunk_tokens)
        return decode(bridge, sequences, input_ids, is_real, options)


def decode(
    bridge: Bridge, rows: list[Sequence], input_ids: torch.Tensor, is_real: torch.Tensor, options: Options
) -> Any:
    """Runs `model.generate`. `rows` hold the real tokens of all but the last column."""
    model = bridge.model
    bridge.begin_decoding(rows, input_ids.shape[1] - 1)
    result = model.module.generate(
        input_ids,
        attention_mask=is_real.to(input_ids.device, torch.long),
        **{model.cache_argument: bridge},
        **options.for_generate(),
    )
    bridge.check_pass_ended()
    if isinstance(result, torch.Tensor):
        return result
    return type(result)(**{name: value for name, value in result.items() if value is not bridge})


def host_tokens(model: Model, name: str, ids: object) -> torch.Tensor:
    """A checked int64 copy, from a tensor."""
    if not isinstance(ids, torch.Tensor) or (ids.numel() > 0 and ids.dtype not in (torch.int32, torch.int64)):
        kind = f"a tensor of {ids.dtype}" if isinstance(ids, torch.Tensor) else f"a {type(ids).__name__}"
        raise TypeError(f"{model.call}: {name} is {kind}, expected a tensor of int64 or int32 token ids")
    tokens = ids.to("cpu", torch.long, copy=True)
    vocabulary = getattr(model.module.get_input_embeddings(), "num_embeddings", 2**63 - 1)
    if len(wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]) > 0:
        raise ValueError(f"{model.call}: {name} holds {int(wrong[0])}, expected 0 to {vocabulary - 1}")
    return tokens


def _real_tokens(call: str, tokens: torch.Tensor, mask: object, options: Options) -> torch.Tensor:
    if mask is None:
        pads = options.token_ids("pad_token_id")
        if not pads or pads[0] in options.token_ids("eos_token_id"):
            return torch.ones_like(tokens, dtype=torch.bool)
        is_real = tokens != pads[0]
    elif not isinstance(mask, torch.Tensor):
        raise TypeError(f"{call}: attention_mask is a {type(mask).__name__}, expected a tensor")
    elif mask.shape != tokens.shape:
        raise ValueError(
            f"{call}: attention_mask has shape {list(mask.shape)}, but input_ids has {list(tokens.shape)}"
        )
    else:
        values = mask.cpu()
        is_real = values == 1
        if not (is_real | (values == 0)).all():
            raise ValueError(f"{call}: attention_mask holds other values than 0 and 1")
    if not is_real[:, -1].all():
        row = int((~is_real[:, -1]).nonzero()[0])
        raise ValueError(f"{call}: row {row} ends in padding, expected padding on the left")
    return is_real
