"""The model runner: appends tokens to the sequences of a `KVCache`, one forward pass at a time."""

from typing import Any, NoReturn, TypeVar

import torch

from cascadekv import KVCache, Sequence, Step
from cascadekv.typing import DTypeLike, Scale

from ._forward import autocast_dtype, forward
from ._model import Model

PAGE_SIZE = 16

AnyRunner = TypeVar("AnyRunner", bound="Runner")


class Runner:
    """A model with the cache of its keys and values. It knows nothing of prompts, padding or sampling."""

    def __init__(self, model: Model, cache: KVCache, dtype: torch.dtype) -> None:
        self.model = model
        self.cache = cache
        #: That of `q`, `k` and `v`.
        self.dtype = dtype

    @classmethod
    def with_new_cache(
        cls: type[AnyRunner],
        model: Model,
        kv_dtype: DTypeLike | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
    ) -> AnyRunner:
        dtype = attention_dtype(model)
        cache = KVCache(
            layers=model.layers,
            kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            dtype=dtype,
            device=model.device,
            page_size=PAGE_SIZE,
            kv_dtype=kv_dtype,
            k_scale=k_scale,
            v_scale=v_scale,
        )
        return cls(model, cache, dtype)

    def fork(self, sequence: Sequence) -> Sequence:
        return self.cache.fork(sequence, 1)[0]

    def lengths(self, sequences: list[Sequence]) -> torch.Tensor:
        return torch.tensor([self.cache.length(sequence) for sequence in sequences], device="cpu")

    def prefill(self, sequences: list[Sequence], tokens: list[torch.Tensor]) -> None:
        """Appends `tokens[i]` to `sequences[i]`. The model sees them as a single row, with no padding."""
        counts = [len(part) for part in tokens]
        spans = zip(map(self.cache.length, sequences), counts, strict=True)
        positions = [torch.arange(start, start + count, device="cpu") for start, count in spans]
        self.run(self.cache.extend(sequences, counts), torch.cat(tokens)[None], torch.cat(positions)[None])

    def decode(self, sequences: list[Sequence], input_ids: torch.Tensor) -> Any:
        """Appends one token of `input_ids` `[rows, 1]` to each sequence, and returns the model's output."""
        positions = self.lengths(sequences)[:, None]
        return self.run(self.cache.extend(sequences, [1] * len(sequences)), input_ids, positions)

    def run(self, step: Step, input_ids: torch.Tensor, position_ids: torch.Tensor) -> Any:
        """The forward pass that fills the slots of `step`. Both tensors are `[batch, tokens]`."""

        def attend(layer: int, q: torch.Tensor, *others: Any, **options: Any) -> Any:
            if q.dtype != self.dtype:
                raise self.model.refusal(f"layer {layer} attends in {q.dtype}, expected {self.dtype}")
            return self.attend(step, layer, q, *others, **options)

        device = self.model.device
        return forward(self.model, attend, input_ids.to(device), position_ids.to(device))

    def attend(self, step: Step, *arguments: Any, **options: Any) -> Any:
        """Every attention call of a pass goes through here, where a subclass can watch it."""
        return step.attend(*arguments, **options)


class _FoundDType(Exception):
    """Ends a forward pass at its first attention call."""


def attention_dtype(model: Model) -> torch.dtype:
    """The dtype in which the model's layers attend: that of autocast, or else of its weights."""
    dtype: torch.dtype = autocast_dtype(model.device) or model.module.dtype
    if "forward" not in vars(model.module):
        return dtype

    # A replaced `forward` may turn autocast on, as accelerate's does. Only a layer can tell.
    def report(layer: int, q: torch.Tensor, *_: Any, **__: Any) -> NoReturn:
        raise _FoundDType(q.dtype)

    zero = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    try:
        forward(model, report, zero, zero)
    except _FoundDType as found:
        (dtype,) = found.args
    return dtype
