"""One public call: the stream that it runs on, and the arrays that it returns."""

from collections.abc import Callable
from typing import Any

from . import _core
from ._compiler import is_traced
from ._frameworks import Framework, framework_for, not_an_array
from .typing import DeviceLike, DTypeLike, State, StreamLike, Tensor, dtype_name

_Shape = tuple[int, ...]


def stream_handle(call: str, stream: StreamLike) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise TypeError(
            f"{call}: stream is {stream!r}, expected a torch or CuPy stream, or a CUDA stream handle"
        )
    return handle


def flag(call: str, name: str, value: object) -> bool:
    try:
        return bool(value)
    except (ValueError, RuntimeError):
        raise TypeError(f"{call}: {name} is a {type(value).__name__}, expected True or False") from None


class Call:
    """Results follow the `anchor` argument in framework, device and dtype."""

    __slots__ = ("_anchor", "_anchor_name", "_chosen_stream", "_name", "context", "core", "framework")

    framework: Framework
    context: _core.Context
    #: The extension, or while `torch.compile` traces the call, a stand-in that adds operators to the graph.
    core: Any

    def __init__(
        self,
        name: str,
        anchor_name: str,
        anchor: Tensor,
        device: DeviceLike | None,
        stream: StreamLike | None,
    ) -> None:
        self._name = name
        self._anchor_name = anchor_name
        self._anchor = anchor
        if is_traced():
            from . import _tracing  # The tracer really imports it, so the order of imports does not matter.

            if stream is None and _tracing.is_tensor(anchor):
                self.framework, self.core, self.context = _tracing.stand_ins(name, device)
                self._chosen_stream = None
                return
        framework = framework_for(anchor.__class__)
        if framework is None:
            raise not_an_array(name, anchor_name, anchor)
        self.framework = framework
        self.core = _core
        cuda_index = framework.cuda_index(anchor)
        if stream is None:
            handle = 0 if cuda_index < 0 else framework.current_stream(cuda_index)
        else:
            handle = stream_handle(name, stream)
        self._chosen_stream = None if stream is None or cuda_index < 0 else handle
        self.context = _core.Context(name, handle, stream is None, device)

    def targets(
        self,
        out: Tensor | State | None,
        out_dtype: DTypeLike | None,
        has_lse: bool,
        reshape: Callable[[_Shape], _Shape] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Where the output and the LSE go: `out`, or new arrays of the anchor's shape after `reshape`."""
        if out is None:
            return self._allocate(out_dtype, has_lse, reshape)
        if isinstance(out, tuple) != has_lse or (has_lse and (len(out) != 2 or out[1] is None)):
            expected = "a State(out, lse)" if has_lse else "an array, or return_lse=True with a State"
            raise TypeError(f"{self._name}: out is a {type(out).__name__}, expected {expected}")
        values, lse = out if has_lse else (out, None)
        if out_dtype is not None and (dtype := self.context.summary("out", values)[1]) != dtype_name(
            out_dtype
        ):
            raise TypeError(f"{self._name}: out has dtype {dtype}, but out_dtype is {dtype_name(out_dtype)}")
        return values, lse

    def result(self, out: Tensor | State | None, values: Tensor, lse: Tensor | None) -> Any:
        """What to return once `targets` has been filled."""
        if out is None:
            values = self.framework.adopt(values)
            lse = None if lse is None else self.framework.adopt(lse)
        return values if lse is None else State(values, lse)

    def _allocate(
        self, out_dtype: DTypeLike | None, has_lse: bool, reshape: Callable[[_Shape], _Shape] | None
    ) -> tuple[Tensor, Tensor | None]:
        shape, dtype, device = self.context.summary(self._anchor_name, self._anchor)
        if reshape is not None:
            shape = reshape(shape)
        if out_dtype is not None:
            asked = dtype_name(out_dtype)
            if asked not in (dtype, "float32"):
                raise TypeError(
                    f"{self._name}: out_dtype is {asked}, "
                    f"expected float32 or {self._anchor_name}'s dtype, {dtype}"
                )
            dtype = asked
        empty = self.framework.empty
        values = empty(shape, dtype, device, self._chosen_stream)
        return values, empty(shape[:-1], "float32", device, self._chosen_stream) if has_lse else None
