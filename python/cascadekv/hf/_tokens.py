"""Token ids and masks as callers pass them, checked and copied to the host."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from ._model import Model


def host_tokens(model: Model, name: str, ids: object) -> torch.Tensor:
    """An int64 copy of a tensor of any integer dtype."""
    if not isinstance(ids, torch.Tensor):
        raise TypeError(f"{model.call}: {name} is a {type(ids).__name__}, expected a tensor of token ids")
    if ids.numel() > 0 and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise TypeError(f"{model.call}: {name} is a tensor of {ids.dtype}, expected integer token ids")
    tokens = ids.to("cpu", torch.long, copy=True)
    vocabulary = getattr(model.module.get_input_embeddings(), "num_embeddings", 2**63 - 1)
    if len(wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]) > 0:
        raise ValueError(f"{model.call}: {name} holds {int(wrong[0])}, expected 0 to {vocabulary - 1}")
    return tokens


def host_mask(model: Model, mask: object, shape: torch.Size) -> torch.Tensor:
    """An attention mask as booleans, true for a token and false for padding."""
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"{model.call}: attention_mask is a {type(mask).__name__}, expected a tensor")
    if mask.shape != shape:
        raise ValueError(
            f"{model.call}: attention_mask has shape {list(mask.shape)}, but input_ids has {list(shape)}"
        )
    values = mask.cpu()
    if not ((values == 0) | (values == 1)).all():
        raise ValueError(f"{model.call}: attention_mask holds other values than 0 and 1")
    return values == 1


def one_row(model: Model, name: str, ids: object) -> torch.Tensor:
    """`[tokens]`, from a list, an array or a tensor of shape `[tokens]` or `[1, tokens]`."""
    tokens = host_tokens(model, name, _as_tensor(ids))
    if tokens.ndim == 0 or tokens.shape[:-1] not in ((), (1,)):
        raise ValueError(
            f"{model.call}: {name} has shape {list(tokens.shape)}, expected [tokens] or [1, tokens]"
        )
    return tokens.flatten()


def unpadded_rows(model: Model, name: str, rows: object) -> list[torch.Tensor]:
    """From rows that `one_row` takes, or from a tokenizer's output for a batch, whose padding is dropped."""
    if isinstance(rows, Mapping) and "input_ids" in rows:
        padded = unpadded_rows(model, f"{name}['input_ids']", rows["input_ids"])
        if "attention_mask" not in rows:
            return padded
        pairs = zip(padded, rows["attention_mask"], strict=True)
        return [row[host_mask(model, _as_tensor(mask), row.shape)] for row, mask in pairs]
    if not isinstance(rows, Iterable):
        raise TypeError(f"{model.call}: {name} is a {type(rows).__name__}, expected a list")
    return [one_row(model, f"{name}[{index}]", ids) for index, ids in enumerate(rows)]


def left_padded(rows: list[torch.Tensor], pad: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids `[rows, longest]`, and a boolean mask that is false for padding."""
    width = max(map(len, rows))
    ids = torch.stack([torch.nn.functional.pad(row, (width - len(row), 0), value=pad) for row in rows])
    return ids, torch.stack([torch.arange(width, device=row.device) >= width - len(row) for row in rows])


def _as_tensor(values: object) -> object:
    if isinstance(values, np.ndarray):
        values = values.tolist()
    return torch.tensor(values, device="cpu") if isinstance(values, list | tuple) else values
