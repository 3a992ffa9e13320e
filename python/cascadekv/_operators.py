"""The functions of `_operations` as `torch.library` operators. Importing this module defines them.

An operation that has results is two operators. `cascadekv::name` is functional, and `cascadekv::name_out`
serves `out=`, where some rows may have to stay as they are.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _operations
from ._frameworks.graph_break import outside_graph
from ._frameworks.torch import NEEDS_BACKWARD, has_tangent
from ._operations.plans import PLANS
from .typing import State, dtype_name

# Unlike `torch.library.custom_op`, this puts no Python between the dispatcher and a function.
_LIBRARY = torch.library.Library("cascadekv", "DEF")  # type: ignore[no-untyped-call]
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


class _Kind(NamedTuple):
    """What a parameter takes. It is one operator argument for each schema, and at most one is not None."""

    schemas: tuple[str, ...]
    types: tuple[Any, ...]


_TENSOR = _Kind(("Tensor",), (Tensor,))
_WRITTEN = _Kind(("Tensor(@!)",), (Tensor,))
_OPTIONAL_TENSOR = _Kind(("Tensor?",), (Tensor,))
_OPTIONAL_WRITTEN = _Kind(("Tensor(@!)?",), (Tensor,))
_FLAG = _Kind(("bool?",), (int,))
_INTEGER = _Kind(("SymInt?",), ((int, torch.SymInt),))
_REAL = _Kind(("float?",), ((int, float, torch.SymInt, torch.SymFloat),))
_WORD = _Kind(("str?",), (str,))


def _or_tensor(kind: _Kind) -> _Kind:
    return _Kind((*kind.schemas, "Tensor?"), (*kind.types, Tensor))


_SCALES = {"k_scale": _or_tensor(_REAL), "v_scale": _or_tensor(_REAL)}
_RESULT_OPTIONS = {"lse_base": _WORD, "out_dtype": _WORD}
_RUN_OPTIONS = {
    "layout": _WORD,
    "scale": _REAL,
    "softcap": _REAL,
    "sinks": _OPTIONAL_TENSOR,
    "alibi_slopes": _OPTIONAL_TENSOR,
    "mask": _OPTIONAL_TENSOR,
    "return_lse": _FLAG,
    **_SCALES,
    **_RESULT_OPTIONS,
}


class _Operator:
    """One operator. `run` and `fake` take its arguments by name, without those that are None."""

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, _Kind],
        run: Callable[..., Any],
        fake: Callable[..., list[Tensor]] | None = None,
        tags: tuple[Any, ...] = (),
    ) -> None:
        self._parameters = parameters
        names = [parameter for parameter, kind in parameters.items() for _ in kind.schemas]

        def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *values: function(
                **{n: v for n, v in zip(names, values, strict=True) if v is not None}
            )

        declared = ", ".join(
            f"{schema.replace('@', parameter)} {parameter}{'_tensor' * place}"
            for parameter, kind in parameters.items()
            for place, schema in enumerate(kind.schemas)
        )
        qualified, returned = f"cascadekv::{name}", "()" if fake is None else "Tensor[]"
        torch.library.define(qualified, f"({declared}) -> {returned}", lib=_LIBRARY, tags=(*_TAGS, *tags))
        torch.library.impl(qualified, "default", by_name(run), lib=_LIBRARY)
        torch.library.register_fake(qualified, by_name(fake or (lambda **_: None)), lib=_LIBRARY)
        self.overload = getattr(torch.ops.cascadekv, name).default

    def flatten(self, call: str, given: Mapping[str, Any]) -> list[Any] | None:
        """The operator's arguments, or None if it cannot take what was given."""
        if any(name not in self._parameters for name, value in given.items() if value is not None):
            return None
        flat = []
        for name, kind in self._parameters.items():
            value = given.get(name)
            matches = [isinstance(value, accepted) for accepted in kind.types]
            if not any(matches) and (value is not None or not kind.schemas[0].endswith("?")):
                return None
            if isinstance(value, Tensor) and _is_differentiated(value):
                raise ValueError(f"{call}: {name} {NEEDS_BACKWARD}")
            flat += [(bool(value) if kind is _FLAG else value) if match else None for match in matches]
        return flat


def _is_differentiated(tensor: Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor)


class _Operation:
    """The operators of one function. `shape` gives that of its output; without it, the function has none."""

    def __init__(
        self,
        name: str,
        call: str,
        function: Callable[..., Any],
        parameters: Mapping[str, _Kind],
        shape: Callable[..., tuple[Tensor, tuple[int, ...]]] | None = None,
        tags: tuple[Any, ...] = (),
    ) -> None:
        self._call, self._function, self._has_results = call, function, shape is not None
        if shape is None:
            self._operator = _Operator(name, parameters, function)
            return

        def run(**arguments: Any) -> list[Tensor]:
            result = function(**arguments)
            return list(result) if isinstance(result, tuple) else [result]

        def fake(**arguments: Any) -> list[Tensor]:
            like, size = shape(**arguments)
            out = like.new_empty(
                size, dtype=torch.float32 if arguments.get("out_dtype") == "float32" else like.dtype
            )
            has_lse = arguments.get("return_lse", "return_lse" not in parameters)
            return [out, like.new_empty(size[:-1], dtype=torch.float32)] if has_lse else [out]

        def run_into(out: Tensor, lse: Tensor | None = None, **arguments: Any) -> None:
            function(out=out if lse is None else State(out, lse), **arguments)

        self._operator = _Operator(name, parameters, run, fake, tags)
        written = {"out": _WRITTEN, "lse": _OPTIONAL_WRITTEN}
        self._into = _Operator(f"{name}_out", {**parameters, **written}, run_into, None, tags)

    def __call__(self, **arguments: Any) -> Any:
        given = dict(arguments)
        for name, as_word in (("device", str), ("out_dtype", dtype_name)):
            if given.get(name) is not None:
                given[name] = as_word(given[name])
        out = given.get("out")
        if isinstance(out, tuple) and len(out) == 2:
            given["out"], given["lse"] = out
        operator = self._into if self._has_results and out is not None else self._operator
        flat = operator.flatten(self._call, given)
        if flat is None:
            return outside_graph(self._function, **arguments)
        results = operator.overload(*flat)
        if results is None:
            return State(*out) if isinstance(out, tuple) else out
        return results[0] if len(results) == 1 else State(*results)


def _run_by_number(
    plan: int, q: Any, k_pages: Any, v_pages: Any, stream: Any = None, **run_options: Any
) -> Any:
    if (found := PLANS.get(plan)) is None:
        raise ValueError("Plan.run: the plan that this graph was traced with no longer exists")
    return _operations.run_plan(found, q, k_pages, v_pages, stream, run_options)


def _dense_output(q: Tensor, v: Tensor, layout: str = "NHD", **_: Any) -> tuple[Tensor, tuple[int, ...]]:
    return q, (*q.shape[:-1], math.prod(v.shape[-2 if layout == "packed4" else -1 :]))


def _paged_output(q: Tensor, v_pages: Tensor, **_: Any) -> tuple[Tensor, tuple[int, ...]]:
    return _dense_output(q, v_pages)


def _like_v_a(v_a: Tensor, **_: Any) -> tuple[Tensor, tuple[int, ...]]:
    return v_a, tuple(v_a.shape)


def _merged_rows(v: Tensor, indptr: Tensor | None = None, **_: Any) -> tuple[Tensor, tuple[int, ...]]:
    return v, (v.shape[0] if indptr is None else indptr.shape[0] - 1, *v.shape[-2:])


def _tensors(*names: str, kind: _Kind = _TENSOR) -> dict[str, _Kind]:
    return dict.fromkeys(names, kind)


_PAGED = {**_tensors("q", "k_pages", "v_pages"), "plan": _INTEGER, **_RUN_OPTIONS}
# Without a capacity, a CUDA graph could not follow the plan's updates.
_run_plan = _Operation(
    "run_plan", "Plan.run", _run_by_number, _PAGED, _paged_output, (torch.Tag.cudagraph_unsafe,)
)
_run_plan_with_capacity = _Operation(
    "run_plan_with_capacity", "Plan.run", _run_by_number, _PAGED, _paged_output
)


def run_plan(number: int, has_capacity: bool, **arguments: Any) -> Any:
    return (_run_plan_with_capacity if has_capacity else _run_plan)(plan=number, **arguments)


def _define(
    name: str, parameters: Mapping[str, _Kind], shape: Callable[..., Any] | None = None
) -> _Operation:
    def function(**arguments: Any) -> Any:
        return getattr(_operations, name)(**arguments)

    function.__qualname__ = name
    return _Operation(name, name, function, {**parameters, "device": _WORD}, shape)


attention = _define(
    "attention",
    {
        **_tensors("q", "k", "v"),
        "causal": _FLAG,
        "window": _INTEGER,
        "num_splits": _INTEGER,
        "batch_invariant": _FLAG,
        **_RUN_OPTIONS,
    },
    _dense_output,
)
append_kv = _define(
    "append_kv",
    {
        "k_pages": _WRITTEN,
        "v_pages": _OPTIONAL_WRITTEN,
        "k": _TENSOR,
        "v": _OPTIONAL_TENSOR,
        "slots": _TENSOR,
        "layout": _WORD,
        **_SCALES,
    },
)
merge_state = _define("merge_state", {**_tensors("v_a", "s_a", "v_b", "s_b"), **_RESULT_OPTIONS}, _like_v_a)
merge_state_in_place = _define(
    "merge_state_in_place",
    {
        **_tensors("v", "s", kind=_WRITTEN),
        **_tensors("v_other", "s_other"),
        "mask": _OPTIONAL_TENSOR,
        "lse_base": _WORD,
    },
)
merge_states = _define(
    "merge_states",
    {**_tensors("v", "s"), "indptr": _OPTIONAL_TENSOR, "num_rows": _or_tensor(_INTEGER), **_RESULT_OPTIONS},
    _merged_rows,
)
