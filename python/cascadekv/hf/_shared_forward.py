"""The forward pass of an enabled model, in which rows that begin alike are computed once.

That happens in the backbone, which trainers with a loss of their own call directly. Only the model's own
`forward` sees the labels.
"""

import contextvars
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from cascadekv import PerformanceWarning, Tree

from ._model import Model
from ._patches import patch_forward, unpatch_forward
from ._python_state import warn_once
from ._tokens import host_mask
from ._tree_pass import PASSED_THROUGH, TreePass, backbone_of, is_in_tree_pass

_CALL = "model.forward"
#: The backbone's attribute that holds the whole model, in a list so that it does not become a submodule.
_OWNER = "cascadekv_owner"
#: Sharing must save this part of the tokens. A common first token is not worth the bookkeeping.
_LEAST_SAVING = 1 / 8
_IGNORED_LABEL = -100
#: Settings that a backbone is always given, and that have no effect without images.
_FOR_IMAGES = {"vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"}

#: While the model computes a loss: the label that each column's logits are scored against.
_targets = contextvars.ContextVar[torch.Tensor | None]("cascadekv.hf targets", default=None)


def install(model: Model) -> None:
    try:
        backbone = backbone_of(model)
    except ValueError as error:  # Its `generate` may share all the same.
        warn_once(_CALL, model.module, "cascadekv", str(error).removeprefix(f"{model.call}: "))
        return
    if _OWNER not in vars(backbone):
        vars(backbone)[_OWNER] = [model.module]
        patch_forward(backbone, _backbone_forward)
        patch_forward(model.module, _model_forward)


def uninstall(module: torch.nn.Module) -> None:
    for part in module.modules():
        vars(part).pop(_OWNER, None)
        unpatch_forward(part)


def _by_name(module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """Those that are not None."""
    names = list(inspect.signature(type(module).forward).parameters)[1:] if arguments else []
    given = dict(zip(names, arguments, strict=False), **options)
    return {name: value for name, value in given.items() if value is not None}


def _model_forward(module: Any, stock: Callable[..., Any], arguments: Any, options: Any) -> Any:
    if torch.compiler.is_compiling() or "labels" not in (given := _by_name(module, arguments, options)):
        return stock(*arguments, **options)
    token = _targets.set(given["shift_labels"] if "shift_labels" in given else given["labels"][..., 1:])
    try:
        return stock(*arguments, **options)
    finally:
        _targets.reset(token)


def _backbone_forward(backbone: Any, stock: Callable[..., Any], arguments: Any, options: Any) -> Any:
    if torch.compiler.is_compiling():
        _warn_while_compiling()
        return stock(*arguments, **options)
    given = _by_name(backbone, arguments, options)
    rows = given.get("input_ids", given.get("inputs_embeds"))
    # A call that brings its own cache is a step of some generation loop.
    has_cache = any(isinstance(value, transformers.Cache) for value in given.values())
    if (
        _OWNER not in vars(backbone)
        or has_cache
        or is_in_tree_pass()
        or rows is None
        or rows.shape[:1] == (1,)
    ):
        return stock(*arguments, **options)
    (module,) = vars(backbone)[_OWNER]
    try:
        output, cause = _run_shared(Model(_CALL, module), stock, given), None
    except (TypeError, ValueError) as error:
        output, cause = None, str(error).removeprefix(f"{_CALL}: ")
    if output is None:
        output = stock(*arguments, **options)  # If the call itself is wrong, this says so.
    if cause is not None:
        warn_once(_CALL, module, "cascadekv", cause)
    return output


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_while_compiling() -> None:
    message = f"{_CALL}: a model runs without cascadekv: torch.compile cannot trace the search for prefixes"
    warnings.warn(message, PerformanceWarning, stacklevel=2)


def _run_shared(model: Model, stock: Callable[..., Any], given: dict[str, Any]) -> Any:
    """What `stock(**given)` returns, or None if the rows have too little in common."""
    if "input_ids" not in given:
        raise ValueError("it is given inputs_embeds, expected input_ids")
    rows = _Rows(
        model, given.pop("input_ids"), given.pop("attention_mask", None), given.pop("position_ids", None)
    )
    if len(rows.tokens) >= (1 - _LEAST_SAVING) * rows.is_token.sum():
        return None
    rows.check_is_exact(model)
    returns_dict = given.pop("return_dict", model.config.return_dict)
    uses_cache = given.pop("use_cache", getattr(model.config, "use_cache", False)) and not (
        model.module.is_gradient_checkpointing and model.module.training and torch.is_grad_enabled()
    )
    given.pop("logits_to_keep", None)  # A backbone may use it to skip work, but need not.
    if others := {name for name, value in given.items() if value is not False} - PASSED_THROUGH - _FOR_IMAGES:
        raise ValueError(f"it is given {min(others)}")
    if uses_cache and model.config is not model.module.config:
        raise ValueError("a multimodal model keeps positions beside its cache; pass use_cache=False")
    cache = _CacheOfRows(model, rows) if uses_cache else None

    def run(**inputs: Any) -> Any:
        output = stock(**inputs, **given, **{model.cache_argument: cache}, use_cache=uses_cache)
        unpacked = {
            name: one.of_rows if isinstance(one, _CacheOfRows) else rows.unpack(name, one)
            for name, one in output.items()
        }
        return type(output)(**unpacked)

    output = TreePass(model, rows.tree, rows.has_holes).run(run, rows.tokens, rows.positions)
    return output if returns_dict else output.to_tuple()


class _Rows:
    """A padded batch as a tree. Two rows share a token if all their tokens and positions up to it agree."""

    def __init__(self, model: Model, input_ids: torch.Tensor, mask: Any, position_ids: Any) -> None:
        if input_ids.ndim != 2 or input_ids.is_floating_point() or input_ids.numel() == 0:
            raise ValueError("input_ids is not integers [batch, tokens]")
        ids = input_ids.cpu().numpy().astype(np.int64)
        self.is_token = (
            np.ones(ids.shape, bool) if mask is None else host_mask(model, mask, input_ids.shape).numpy()
        )
        self._has_positions, self._has_mask = position_ids is not None, mask is not None
        self._columns = np.broadcast_to(
            position_ids.cpu() if self._has_positions else range(ids.shape[1]), ids.shape
        )
        starts = np.diff(self.is_token.astype(np.int8), prepend=0) == 1
        self.has_holes = bool((starts.sum(1) > 1).any())

        pairs = np.stack([ids, self._columns], -1)[self.is_token].astype(np.int32)
        distinct, numbers = np.unique(pairs.view(np.int64), return_inverse=True)
        sequences = np.split(numbers.ravel(), self.is_token.sum(1).cumsum()[:-1])
        self.tree, packed, index = Tree.from_sequences(sequences)
        self.tokens, self.positions = distinct[packed, None].view(np.int32).T.astype(np.int64)
        places: NDArray[np.int64] = np.full(ids.shape, len(packed))  # Padding takes a row of zeros.
        places[self.is_token] = np.concatenate(index)
        self._places = torch.from_numpy(places).to(input_ids.device)

    def check_is_exact(self, model: Model) -> None:
        """Refuses what would make the result differ from stock's."""
        model.check_length(int(self._columns.max()) + 1)
        if self._has_positions and not self._has_mask and (np.diff(self._columns) != 1).any():
            raise ValueError("its position_ids pack several texts into a row")
        # Some models number the columns, and others the tokens. Rotary embeddings mind only the distances.
        is_left_padded = (self.is_token.argmax(1) > 0).any()
        if not self._has_positions and (self.has_holes or (is_left_padded and not model.ropes)):
            raise ValueError("it has padding before a row's tokens, and no position_ids")
        if (targets := _targets.get()) is not None:
            is_scored = (targets != _IGNORED_LABEL).cpu().numpy()
            if (is_scored & ~self.is_token[:, : is_scored.shape[1]]).any():
                raise ValueError(f"its labels score the logits of padding, expected {_IGNORED_LABEL} there")

    def unpack(self, name: str, packed: Any) -> Any:
        """One field of the backbone's output, with zeros for padding."""
        if packed is None or isinstance(packed, tuple):
            return packed and tuple(self.unpack(name, one) for one in packed)
        if name in ("last_hidden_state", "hidden_states"):
            return self.gather(packed, -3, -2)
        if name == "router_logits" and packed.shape[:-1] == self.tokens.shape:
            return self.gather(packed[None], 0, 1).flatten(0, 1)
        raise ValueError(f"it returns {name}")

    def gather(self, packed: torch.Tensor, batch_axis: int, token_axis: int) -> torch.Tensor:
        """From one row of the tree's tokens to the batch's rows and columns."""
        tokens = packed.movedim((batch_axis, token_axis), (0, 1))[0]
        rows = torch.cat([tokens, torch.zeros_like(tokens[:1])])[self._places]
        return rows.movedim((0, 1), (batch_axis, token_axis))


class _CacheOfRows(transformers.DynamicCache):  # type: ignore[misc]
    """Stays empty. It passes each layer's keys and values on to the cache that stock would return."""

    def __init__(self, model: Model, rows: _Rows) -> None:
        super().__init__(config=model.config)
        self.of_rows = transformers.DynamicCache(config=model.config)
        self._rows = rows

    def update(self, keys: torch.Tensor, values: torch.Tensor, *others: Any, **options: Any) -> Any:
        self.of_rows.update(
            self._rows.gather(keys, 0, 2), self._rows.gather(values, 0, 2), *others, **options
        )
        return keys, values
