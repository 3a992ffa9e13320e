"""What the wrapper classes have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cascadekv import Description, Ragged, State

from ._alibi import shift_lse, slopes_for
from ._arguments import Heads, PagedCache, check_tensors, choice, integer, read_layout, refuse, split_cache
from ._options import UNSCALED, Options, Scales, attend, read_window
from ._plans import Plans, Step
from ._tables import GraphBuffers, HostIntegers, Pages, check_block_tables, check_redundant


class Wrapper:
    """Holds a step and runs it. The workspace only names the device, because a plan owns its memory."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._name = type(self).__name__
        check_tensors(self._name, float_workspace_buffer=float_workspace_buffer)
        self.device = float_workspace_buffer.device
        """The device of the workspace buffer, on which the wrapper runs."""
        self._layout = read_layout(self._name, kv_layout)
        self._plans = Plans(self.device)
        self._step: Step | None = None
        self._buffers: list[GraphBuffers] = []  # One for each level, with `use_cuda_graph`.
        self._zeroes_output = False  # For the rows past the batch's, which a kernel does not write.

    @property
    def is_cuda_graph_enabled(self) -> bool:
        """Whether the wrapper was made with `use_cuda_graph`."""
        return bool(self._buffers)

    def describe(self) -> Description:
        """The prefixes that the planned step shares. FlashInfer has no such call."""
        return self._plans.get(self._planned(f"{self._name}.describe")).describe()

    def reset_workspace_buffer(self, *buffers: object, **named_buffers: object) -> None:
        """Has no effect, because the workspace buffers are not used."""

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Has no effect, because no kernel is compiled at run time."""

    def end_forward(self) -> None:
        """Has no effect. Programs for earlier versions of FlashInfer call it."""

    def _planned(self, call: str) -> Step:
        if self._step is None:
            raise ValueError(f"{call}: nothing is planned; call plan or begin_forward first")
        return self._step

    def _allocate(self, q: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return q.new_zeros(shape, dtype=dtype) if self._zeroes_output else q.new_empty(shape, dtype=dtype)

    def _attend(
        self,
        call: str,
        step: Step,
        q: Tensor,
        cache: PagedCache,
        scales: Scales = UNSCALED,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        **run_options: Any,
    ) -> Any:
        """Either of `out` and `lse` may be given without the other."""
        check_tensors(call, q=q)
        k, v = cache if isinstance(step.table, Ragged) else split_cache(call, cache, self._layout)
        out_dtype = getattr(torch, step.heads.dtypes.out)
        if out is None:
            out = self._allocate(q, (*q.shape[:-1], step.heads.v_head_dim), out_dtype)
        else:
            check_tensors(call, out=out)
            if out.dtype not in (out_dtype, torch.float32):
                raise TypeError(f"{call}: out has dtype {out.dtype}, expected the planned {out_dtype}")
        if lse is None and return_lse:
            lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        attend(
            call,
            self._plans.get(step).run,
            q,
            k,
            v,
            step.options,
            scales,
            layout=self._layout,
            mask=None if step.mask is None else step.mask[: len(q)],
            out=out if lse is None else State(out, lse),
            return_lse=lse is not None,
            **run_options,
        )
        return (out, lse) if return_lse else out


class BatchWrapper(Wrapper):
    """`plan`, `run` and `forward` for decode and prefill, which differ only in their signatures."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str,
        graph_buffers: dict[str, Tensor | None] | None,
        batch_invariant: bool,
        **unsupported: object,
    ) -> None:
        super().__init__(float_workspace_buffer, kv_layout)
        refuse(self._name, **unsupported)
        self._batch_invariant = bool(batch_invariant)
        self._captured: Step | None = None  # The step that was planned when a CUDA graph captured a run.
        if graph_buffers is not None:
            self._buffers.append(GraphBuffers(self._name, **graph_buffers))

    def _new_step(
        self,
        call: str,
        keys: Pages | Ragged,
        q_lens: HostIntegers,
        heads: Heads,
        options: Options,
        *,
        seq_lens: Tensor | None,
        block_tables: Tensor | None = None,
        fixed_split_size: int | None,
        disable_split_kv: bool,
        has_sinks: bool | None,
    ) -> Step:
        check_redundant(call, "seq_lens", seq_lens, np.asarray(keys.lengths))
        if isinstance(keys, Pages):
            check_block_tables(call, block_tables, keys)
        if options.has_alibi:
            slopes_for(heads.q_heads, self.device)  # Uploads them now, which a CUDA graph could not.
        # Programs fix or disable split-KV to get batch invariance.
        is_fixed = fixed_split_size is not None and integer(call, "fixed_split_size", fixed_split_size) >= 0
        batch_invariant = self._batch_invariant or is_fixed or bool(disable_split_kv)
        return Step(
            keys.table() if isinstance(keys, Pages) else keys,
            q_lens,
            heads,
            options,
            batch_invariant,
            None if has_sinks is None else bool(has_sinks),
        )

    def _load(self, call: str, step: Step, tables: Sequence[Tensor], max_rows: int) -> None:
        """Makes `step` the current one. `tables` and `max_rows` count only with `use_cuda_graph`."""
        if self._buffers:
            (buffers,) = self._buffers
            buffers.check(call, tables)
            self._check_replayable(call, step)
            self._plans.load(call, step, buffers.capacity(max_rows))
            buffers.fill(tables)
        else:
            self._plans.load(call, step)
        self._step = step

    def _check_replayable(self, call: str, step: Step) -> None:
        """Refuses the changes that a FlashInfer graph would follow or refuse, and this one would ignore."""
        if (captured := self._captured) is None:
            return
        if (captured.mask is None) != (step.mask is None):
            raise ValueError(
                f"{call}: a CUDA graph captured a step {'without' if captured.mask is None else 'with'} a "
                "custom mask; pass a mask to every plan of this wrapper or to none"
            )
        if self._batch_invariant and (captured.heads, captured.options) != (step.heads, step.options):
            raise ValueError(
                f"{call}: a CUDA graph captured a step with {captured.options} and {captured.heads}; "
                "with batch_invariant=True, later steps must have the same"
            )

    def _run(
        self,
        call: str,
        step: Step,
        q: Tensor,
        cache: PagedCache,
        scales: Scales,
        *,
        return_lse: bool,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        lse_base: str = "log2",
        window_left: int | None = None,
        sinks: Tensor | None = None,
    ) -> Any:
        if step.has_sinks not in (None, sinks is not None):
            raise ValueError(
                f"{call}: sinks is {'missing' if sinks is None else 'given'}, "
                f"but plan had has_sinks={step.has_sinks}"
            )
        if window_left is not None:
            step = step.with_options(step.options._replace(window=read_window(call, window_left)))
        base, has_lse = (
            choice(call, "lse_base", lse_base, {"log2": "2", "ln": "e"}),
            return_lse or lse is not None,
        )
        if step.options.has_alibi and (sinks is not None or (has_lse and self._buffers)):
            raise NotImplementedError(
                f"{call}: ALIBI with sinks, or with an LSE under use_cuda_graph, is not supported"
            )
        result = self._attend(
            call,
            step,
            q,
            cache,
            scales,
            out=out,
            lse=lse,
            return_lse=return_lse,
            lse_base=base,
            sinks=sinks,
        )
        if step.options.has_alibi and has_lse:
            assert not isinstance(step.table, list)
            shift_lse(result[1] if lse is None else lse, np.asarray(step.table.lengths), step.q_lens, base)
        if self._buffers and _is_capturing(q):
            self._captured = self._step
        return result

    def _forward(
        self, call: str, q: Tensor, cache: PagedCache, options: Options, scales: Scales, return_lse: bool
    ) -> Any:
        """Runs with `options`, defaults included, in place of those of `plan`, as FlashInfer does.

        They stay for later runs. But a `batch_invariant` wrapper keeps its plan, and refuses to override it.
        """
        step = self._planned(call)
        if step.mask is not None:
            options = options._replace(causal=False)
        if self._batch_invariant and (names := step.options.overridden_by(options, step.heads.head_dim)):
            raise ValueError(
                f"{call}: this call would override the {' and '.join(names)} given to plan, which "
                "batch_invariant=True does not allow; pass the same here, or call run"
            )
        step = step.with_options(options)
        result = self._run(call, step, q, cache, scales, return_lse=return_lse)
        if not self._batch_invariant:
            self._step = step
        return result


def _is_capturing(q: Tensor) -> bool:
    return q.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
