"""Tells whether a model would still compute the keys and values that were kept from it.

Version counters miss fused optimizers, writes through `.data`, adapters and hooks, so this looks at values.
A checksum covers every parameter and buffer. A probe, which computes the keys and values of a few tokens
again, covers what no tensor holds. Each reads the weights once, as a decode step does.
"""

import itertools
from typing import Any, NamedTuple

import torch

import cascadekv

from ._forward import Call
from ._internals import plain_tensors
from ._layout import is_close
from ._model import Model
from ._runner import Runner
from ._store import Store
from ._wrappers import adapter_state

WEIGHTS_CHANGED = "the model's weights changed or moved"

_PROBE_TOKENS = 8
#: Word `i` of a tensor is added to sum `i % _SUMS`. A prime, so that moving a row moves it to other sums.
_SUMS = 8191
_TENSORS_AT_ONCE = 256


class Fingerprint:
    """Of a model as it is now, for the keys and values of `tokens`."""

    def __init__(self, model: Model, tokens: torch.Tensor) -> None:
        # The probe's tokens keep their positions, so that it also sees a change to far positions alone.
        spread = {(len(tokens) - 1) * index // (_PROBE_TOKENS - 1) for index in range(_PROBE_TOKENS)}
        self._positions = torch.tensor(sorted(spread), device="cpu")
        self._tokens = tokens[self._positions]
        self._placement = model.device, model.module.dtype
        self._adapters = adapter_state(model.module)
        self._arithmetic = _arithmetic_settings()
        self._probed = self._probe(model)
        self._checksums = _checksums(model)

    def change(self, model: Model) -> str | None:
        """What has changed since, or None."""
        if (model.device, model.module.dtype) != self._placement:
            return WEIGHTS_CHANGED
        if adapter_state(model.module) != self._adapters:
            return "the model's adapters changed"
        # The probe goes first, because a forward pass resets the buffers of a rescaled rotary embedding.
        probed = self._probe(model)
        if _checksums(model) != self._checksums:
            return WEIGHTS_CHANGED
        if probed.dtype != self._probed.dtype:
            return f"autocast changed the model's attention from {self._probed.dtype} to {probed.dtype}"
        if probed.equals(self._probed):
            return None
        # Only another order of summation excuses a difference: other settings, or kernels that do not repeat.
        repeats = probed.equals(self._probe(model))
        if probed.is_close(self._probed) and not (repeats and _arithmetic_settings() == self._arithmetic):
            return None
        if not repeats:
            raise model.refusal("its keys differ from pass to pass, as with dropout; call model.eval()")
        return "the model's keys and values changed (through a hook, a setting or its configuration)"

    def _probe(self, model: Model) -> "_Probed":
        runner = _RecordingRunner(model, Store(model))
        row, tokens, positions = runner.store.create(), self._tokens.numpy(), self._positions.numpy()
        runner.prefill_at([row], [len(tokens)], tokens[None], positions[None])
        # A recurrent state is far larger than the keys of a few tokens, so its sums stand for it.
        sums = [part.float().sum(-1) for part in runner.own_state(row)]
        kept = [tensor.flatten().float() for tensor in (*runner.kept, *sums)]
        return _Probed(
            runner.store.layout.dtype, runner.settings, torch.cat(kept).cpu(), list(map(len, kept))
        )


class _Probed(NamedTuple):
    dtype: torch.dtype
    settings: list[tuple[Any, ...]]
    """Each layer's window, chunk, scale and soft cap. A few tokens would not show a change of window."""
    values: torch.Tensor
    """Each layer's keys, values and states, back to back."""
    sizes: list[int]

    def equals(self, other: "_Probed") -> bool:
        return self.settings == other.settings and torch.equal(_bytes(self.values), _bytes(other.values))

    def is_close(self, other: "_Probed") -> bool:
        if (self.settings, self.sizes) != (other.settings, other.sizes):
            return False
        pairs = zip(torch.split(self.values, self.sizes), torch.split(other.values, self.sizes), strict=True)
        return all(is_close(ours, theirs, self.dtype) for ours, theirs in pairs)


class _RecordingRunner(Runner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.settings: list[tuple[Any, ...]] = []
        self.kept: list[torch.Tensor] = []

    def watch(self, call: Call, k: torch.Tensor, v: torch.Tensor | None, options: dict[str, Any]) -> None:
        self.settings.append((call.mask.window, call.mask.chunk, options["scale"], options["softcap"]))
        self.kept += [k] if v is None else [k, v]


def _arithmetic_settings() -> tuple[Any, ...]:
    """Settings that change how sums are rounded, and nothing else."""
    matmul = torch.backends.cuda.matmul
    return (
        torch.get_num_threads(),
        cascadekv.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
    )


def _checksums(model: Model) -> list[int]:
    """One for each parameter and buffer. They are sums of integers, so they repeat exactly on any device."""
    held = itertools.chain(model.module.parameters(), model.module.buffers())
    tensors = [plain for tensor in held for plain in plain_tensors(tensor.detach())]
    generator = torch.Generator().manual_seed(0)
    odd_factors = (torch.randint(2**62, (_SUMS,), generator=generator, device="cpu") * 2 + 1).to(model.device)
    checksums = []
    for start in range(0, len(tensors), _TENSORS_AT_ONCE):
        group = tensors[start : start + _TENSORS_AT_ONCE]
        sums = torch.zeros(len(group), _SUMS, dtype=torch.long, device=model.device)
        for tensor, out in zip(group, sums, strict=True):
            words = _words(tensor.to(model.device))
            if whole := len(words) // _SUMS * _SUMS:
                torch.sum(words[:whole].view(-1, _SUMS), 0, out=out)
            out[: len(words) - whole].add_(words[whole:])
        # Without the shift, two changes to the top bit of a word, which is a sign, would cancel.
        checksums.append(((sums ^ (sums >> 32)) * odd_factors).sum(1))
    return torch.cat(checksums).tolist()


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes as int64. A view, unless the tensor is not contiguous or not made of whole words."""
    data = _bytes(tensor)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return data.view(torch.long)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
