"""`generate`: `model.generate` for a padded batch of prompts."""

from typing import Any

import torch

from cascadekv.typing import DTypeLike, Scale

from ._decoding import decode
from ._model import Model
from ._options import Options
from ._prefill import prefill_rows
from ._runner import Runner
from ._store import Row, Store
from ._tokens import host_mask, host_tokens


def generate(
    model: Any,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    *,
    inputs: torch.Tensor | None = None,
    kv_dtype: DTypeLike | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    **options: Any,
) -> Any:
    """`model.generate`, with rows that begin alike, their samples and their beams sharing one prefix.

    Args:
        model: A transformers model, which PEFT, `torch.compile` or `DistributedDataParallel` may wrap.
        input_ids: `[rows, tokens]`, padded on the left.
        attention_mask: 1 for a token and 0 for padding. By default it is inferred as `model.generate` does.
        inputs: Another name for `input_ids`, as in `model.generate`.
        kv_dtype, k_scale, v_scale: Those of `KVCache`. "float8_e4m3fn" rounds keys and values to one byte.
        options: Those of `model.generate`, with the `pixel_values` and the like of a processor's output.

    Returns:
        What `model.generate` returns. With `return_dict_in_generate`, the cache in it is None.
    """
    checked = Model("hf.generate", model)
    if inputs is not None and input_ids is not None:
        raise TypeError("hf.generate: both inputs and input_ids are given, expected one of them")
    checked_options = Options(checked, options)
    runner = Runner(checked, Store(checked, kv_dtype, k_scale, v_scale))
    return generate_with(runner, input_ids if inputs is None else inputs, attention_mask, checked_options)


def generate_with(runner: Runner, input_ids: Any, attention_mask: object, options: Options) -> Any:
    model = runner.model
    tokens = host_tokens(model, "input_ids", input_ids)
    if tokens.ndim != 2 or tokens.numel() == 0:
        raise ValueError(
            f"{model.call}: input_ids has shape {list(tokens.shape)}, expected a non-empty [rows, tokens]"
        )
    if attention_mask is None:
        mask = _inferred_mask(tokens, options)
    else:
        mask = host_mask(model, attention_mask, tokens.shape)
    if not mask[:, -1].all():
        row = int((~mask[:, -1]).nonzero()[0])
        raise ValueError(f"{model.call}: row {row} ends in padding, expected padding on the left")

    rows = [row[is_token] for row, is_token in zip(tokens, mask, strict=True)]
    rows = runner.images.keyed(model, rows, {**options.images, "attention_mask": mask.long()})

    def prefill() -> list[Row]:
        return prefill_rows(runner, runner.store.create(), [row[:-1] for row in rows], options.chunk_tokens)

    return decode(runner, prefill, input_ids.long(), mask, options)


def _inferred_mask(tokens: torch.Tensor, options: Options) -> torch.Tensor:
    """The pad token is padding, unless it is also an end token."""
    pads = options.token_ids("pad_token_id")
    if not pads or pads[0] in options.token_ids("eos_token_id"):
        return torch.ones_like(tokens, dtype=torch.bool)
    return tokens != pads[0]
