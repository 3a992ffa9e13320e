"""The model runner: appends tokens to the sequences of a `KVCache`, one forward pass at a time."""

from typing import Any, NoReturn, TypeVar

import torch

from cascadekv import KVCache, Sequence, Step
from cascadekv.typing import DTypeLike, Scale, dtype_name

from ._forward import autocast_dtype, forward
from ._graphs import Graphs
from ._model import Model
from ._transfers import upload

PAGE_SIZE = 16

AnyRunner = TypeVar("AnyRunner", bound="Runner")


class Runner:
    """A model with the cache of its keys and values. It knows nothing of prompts, padding or sampling."""

    def __init__(self, model: Model, cache: KVCache, dtype: torch.dtype, outlives_call: bool = False) -> None:
        self.model = model
        self.cache = cache
        #: That of `q`, `k` and `v`.
        self.dtype = dtype
        #: Without them, every step runs eagerly.
        self.graphs: Graphs | None = None
        #: Whether the cache is kept after `generate` returns.
        self.outlives_call = outlives_call
        self.has_decoded = False

    @classmethod
    def with_new_cache(
        cls: type[AnyRunner],
        model: Model,
        kv_dtype: DTypeLike | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        pages: int | None = None,
    ) -> AnyRunner:
        """With `pages`, the pool has that size for good."""
        dtype = attention_dtype(model)
        cache = KVCache(
            layers=model.layers,
            kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            dtype=dtype,
            device=model.device,
            page_size=PAGE_SIZE,
            min_pages=pages or 0,
            max_pages=pages,
            kv_dtype=kv_dtype,
            k_scale=k_scale,
            v_scale=v_scale,
        )
        return cls(model, cache, dtype)

    def suits(self, model: Model) -> bool:
        """Whether the cache has the place, shape and dtype that `model` needs."""
        ours, theirs = ((one.device, one.layers, one.kv_heads, one.head_dim) for one in (self.model, model))
        return ours == theirs and attention_dtype(model) == self.dtype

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
        if self.graphs is not None and self.graphs.can_decode(self.model, len(sequences)):
            output = self.graphs.decode(self.model, sequences, input_ids)
        else:
            positions = self.lengths(sequences)[:, None]
            output = self.run(self.cache.extend(sequences, [1] * len(sequences)), input_ids, positions)
        self.has_decoded = True
        return output

    def run(self, step: Step, input_ids: torch.Tensor, position_ids: torch.Tensor) -> Any:
        """The forward pass that fills the slots of `step`. Both tensors are `[batch, tokens]`."""

        def attend(layer: int, q: torch.Tensor, *others: Any, **options: Any) -> Any:
            self.model.check_attends_in(self.dtype, layer, q)
            return self.attend(step, layer, q, *others, **options)

        device = self.model.device
        inputs = (upload(x.numpy(), device) if x.is_cpu else x.to(device) for x in (input_ids, position_ids))
        return forward(self.model, attend, *inputs)

    def attend(self, step: Step, *arguments: Any, **options: Any) -> Any:
        """Every attention call of a pass goes through here, where a subclass can watch it."""
        return step.attend(*arguments, **options)


def page_bytes(model: Model, dtype: torch.dtype, kv_dtype: DTypeLike | None) -> int:
    """Of the keys and values of one page, in all layers."""
    is_float8 = kv_dtype is not None and dtype_name(kv_dtype) == "float8_e4m3fn"
    return (
        2 * model.layers * PAGE_SIZE * model.kv_heads * model.head_dim * (1 if is_float8 else dtype.itemsize)
    )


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
