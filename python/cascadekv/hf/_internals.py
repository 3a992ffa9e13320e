"""Every use of a private name of torch or transformers. `test_hf_internals.py` has a test for each.

That of `abandon_capture` is in `test_hf_graphs.py`.
"""

import contextlib
import contextvars
import copy
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import transformers
from torch._dynamo import eval_frame, exc
from transformers import cache_utils

from ._patches import earlier_forward, foreign_forward, is_ours, unpatch_forward

Result = TypeVar("Result")

#: What a function that is compiled with `fullgraph=True` raises if it cannot be.
COMPILE_ERRORS = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)

#: Gradient checkpointing leaves the first on a model, and `output_hidden_states` the second.
_IDLE_HOOKS = {
    ("transformers.modeling_utils", "make_inputs_require_grads"),
    ("transformers.utils.output_capturing", "output_capturing_hook"),
}
_CASTING_WRAPPERS = {
    ("accelerate.utils.operations", "forward"),
    ("accelerate.utils.operations", "ConvertOutputsToFp32"),
    ("torch.amp.autocast_mode", "decorate_autocast"),
}

#: A configuration, and the attention implementation that it names in this context.
_attention = contextvars.ContextVar[tuple[Any, str] | None]("cascadekv.hf attention", default=None)
_stock_property = transformers.PreTrainedConfig._attn_implementation
_stance_lock = threading.RLock()
_checkpoint_locks = weakref.WeakKeyDictionary[torch.nn.Module, Any]()
_abandoned_graphs: list[torch.cuda.CUDAGraph] = []


def _attention_implementation(config: Any) -> Any:
    # torch.compile cannot trace a context variable, and `run_uncompiled` keeps it out of our forward passes.
    if not torch.compiler.is_dynamo_compiling() and (chosen := _attention.get()) and chosen[0] is config:
        return chosen[1]
    return _stock_property.fget(config)


# The public `set_attn_implementation` would switch a model for every thread, and an interrupt could leave
# it switched. Outside `run_with_attention`, this property does what transformers' own does.
transformers.PreTrainedConfig._attn_implementation = _stock_property.getter(_attention_implementation)


def run_with_attention(config: Any, name: str, function: Callable[[], Result]) -> Result:
    """Runs `function` in a context of its own, where the layers of `config` use the attention `name`."""
    context = contextvars.copy_context()
    context.run(_attention.set, (config, name))
    return context.run(function)


def config_with_attention(config: Any, name: str) -> Any:
    """A copy whose layers use the attention `name`, also in compiled code."""
    twin = copy.copy(config)
    twin._attn_implementation_internal = name
    return twin


def copy_modules(module: torch.nn.Module) -> Any:
    """A copy of every module in the tree. Each shares its tables of parameters and buffers."""
    twin = object.__new__(type(module))
    children = {name: None if one is None else copy_modules(one) for name, one in module._modules.items()}
    vars(twin).update(vars(module), _modules=children)
    unpatch_forward(twin)  # It is bound to the original.
    if not has_hooks(twin):
        twin._forward_hooks = {}  # torch.compile cannot trace transformers' idle ones.
    return twin


def with_module_replaced(module: torch.nn.Module, old: torch.nn.Module, new: torch.nn.Module) -> Any:
    """Copies only the modules that hold `old`, at any depth."""
    if module is old:
        return new
    twin = object.__new__(type(module))
    children = {
        name: with_module_replaced(one, old, new) if one is not None and old in one.modules() else one
        for name, one in module._modules.items()
    }
    vars(twin).update(vars(module), _modules=children)
    return twin


@contextlib.contextmanager
def recomputing_through(model: torch.nn.Module, run: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """What this thread checkpoints in the block is called as `run(function)`, also in the backward pass."""
    thread = threading.get_ident()

    def wrapped(
        checkpoint: Callable[..., Any], function: Callable[..., Any], /, *inputs: Any, **options: Any
    ) -> Any:
        def repeat(*arguments: Any, **named: Any) -> Any:
            return run(functools.partial(function, *arguments, **named))

        return checkpoint(repeat if threading.get_ident() == thread else function, *inputs, **options)

    # Those of transformers, and of torch's `checkpoint_wrapper`.
    names = ("_gradient_checkpointing_func", "checkpoint_fn")
    with _checkpoint_locks.setdefault(model, threading.RLock()):
        found = [
            (held, name, held[name]) for held in map(vars, model.modules()) for name in names if name in held
        ]
        try:
            for held, name, checkpoint in found:
                held[name] = functools.partial(wrapped, checkpoint)
            yield
        finally:
            for held, name, checkpoint in found:
                held[name] = checkpoint


def has_hooks(module: torch.nn.Module) -> bool:
    """Apart from those that do nothing in a pass without gradients or extra outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return not _IDLE_HOOKS.issuperset(map(_origin, hooks))


def has_replaced_forward(module: torch.nn.Module) -> bool:
    """Apart from ours, accelerate's, which only casts, and TRL's, which passes a decode step on."""
    forward = vars(module).get("forward")
    while forward is not None and getattr(forward, "__self__", module) is module:
        function = getattr(forward, "__func__", forward)
        if is_ours(function):
            forward = earlier_forward(module)
        elif _origin(function) in _CASTING_WRAPPERS:
            forward = function.__wrapped__
        elif _origin(function) == ("trl.trainer.utils", "_fused_forward"):
            forward = inspect.getclosurevars(function).nonlocals.get("original_forward", object())
        else:
            return function is not type(module).forward
    return forward is not None


def _origin(function: Any) -> tuple[str, str]:
    """Where its code is defined. `functools.wraps` overwrites `__module__` and `__name__`."""
    if isinstance(function, types.FunctionType):
        return function.__globals__.get("__name__", ""), function.__code__.co_name
    return type(function).__module__, type(function).__name__


def has_global_hooks() -> bool:
    registry = torch.nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)


def abandon_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """Ends the capture on the current stream, whatever state it is in."""
    try:
        graph.capture_end()
    except RuntimeError:
        # CUDA has spoiled the capture. torch may then go on allocating for it, and referring to `graph`.
        _abandoned_graphs.append(graph)
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)


def redirect_calls(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    """Makes `module(...)` call `function`, in place of both its hooks and its `forward`."""
    vars(module).update(_call_impl=function, _compiled_call_impl=None)


def without_compile_wrapper(module: Any) -> Any:
    """The `model` of `torch.compile(model)`. Anything else is returned as it is."""
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def is_compiled(module: torch.nn.Module) -> bool:
    """After `torch.compile(module)`, `module.compile()` or `module.forward = torch.compile(...)`."""
    forward = foreign_forward(module)
    return module._compiled_call_impl is not None or hasattr(forward, "_torchdynamo_orig_callable")


def run_uncompiled(function: Callable[[], Result]) -> Result:
    """Runs `function` with `torch.compile` turned off. torch has one such switch for all threads."""
    with _stance_lock:
        stance = eval_frame._stance
        try:
            torch.compiler.set_stance("force_eager")
            return function()
        finally:
            eval_frame._stance = stance  # Unlike a call, an assignment cannot be interrupted.


def plain_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold the data of a subclass, such as a quantized weight. A plain one holds its own."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [plain for part in parts if isinstance(part, torch.Tensor) for plain in plain_tensors(part)]


def state_count(layer: Any) -> int:
    """How many recurrent and convolution states a stock cache layer has room for."""
    return int(layer.number_of_states)


def new_state_layer(count: int) -> Any:
    return cache_utils.LinearAttentionLayer(number_of_states=count)


def held_states(layer: Any) -> dict[tuple[str, int], torch.Tensor]:
    """By kind and index."""
    kinds = {"conv": layer.conv_states, "recurrent": layer.recurrent_states}
    return {(kind, i): one for kind, held in kinds.items() for i, one in held.items() if one is not None}


def hold_state(layer: Any, name: tuple[str, int], tensor: torch.Tensor) -> None:
    """As if earlier tokens had left it there. The layer does not copy it."""
    kind, index = name
    getattr(layer, f"{kind}_states")[index] = tensor
    getattr(layer, f"is_{kind}_states_initialized")[index] = layer.has_previous_state[index] = True
    if kind == "conv":
        layer.conv_kernel_size[index], layer.dtype, layer.device = (
            tensor.shape[-1],
            tensor.dtype,
            tensor.device,
        )


def generation_positions(module: Any, input_ids: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    """The `position_ids` that `generate` gives an unpadded prompt. It may store `rope_deltas` on `module`."""
    inputs = {**inputs, "attention_mask": torch.ones_like(input_ids)}
    return module._prepare_position_ids_for_generation(input_ids, inputs)  # type: ignore[no-any-return]
