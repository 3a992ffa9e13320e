"""A check of one model against its own eager attention."""

from typing import Any

import torch

from ._forward import run_model
from ._generate import generate_with
from ._model import Model
from ._options import GREEDY, Options
from ._runner import Runner
from ._store import Store
from ._tokens import left_padded

#: On the relative L2 error of the logits. In 16 bits both sides round in every layer.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_PREFIX_TOKENS = 37
_TAIL_TOKENS = (2, 9, 5)
_NEW_TOKENS = 4
#: Eager attention needs memory in the square of the length, so a longer window is not crossed.
_LONGEST_WINDOW = 1024


def verify(model: Any) -> None:
    """Generates from three padded rows with a shared prefix, and compares the logits with eager attention's.

    Raises:
        ValueError: The model is not supported.
        RuntimeError: The logits differ by more than rounding explains.
    """
    checked = Model("hf.verify", model)
    runner, rows = Runner(checked, Store(checked)), _rows(checked)
    input_ids, mask = left_padded(rows, 0)
    options = {
        **GREEDY,
        "max_new_tokens": _NEW_TOKENS,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    result = generate_with(runner, input_ids.to(checked.device), mask, Options(checked, options))
    actual = torch.stack(result.logits, 1).double()
    steps = actual.shape[1]

    keep = {"logits_to_keep": steps} if "logits_to_keep" in checked.arguments else {}
    texts = [text[None, -len(row) - steps : -1] for text, row in zip(result.sequences, rows, strict=True)]

    def eager_logits(text: torch.Tensor) -> Any:
        positions = torch.arange(text.shape[1], device=text.device)[None]
        return checked.module(input_ids=text, position_ids=positions, use_cache=False, **keep).logits[
            :, -steps:
        ]

    expected = run_model(checked, "eager", lambda: torch.cat([eager_logits(text) for text in texts])).double()

    # An offset common to a row's logits changes no probability, and must not excuse an error.
    actual, expected = (logits - logits.mean(-1, keepdim=True) for logits in (actual, expected))
    error = float((actual - expected).square().sum().sqrt() / expected.square().sum().sqrt())
    if not error <= _TOLERANCE[dtype := runner.store.layout.dtype]:
        raise RuntimeError(
            f"hf.verify: the logits of {type(checked.module).__name__} differ from eager attention's "
            f"by {error:.2g} (relative L2), expected at most {_TOLERANCE[dtype]:g} in {dtype}"
        )


def _rows(model: Model) -> list[torch.Tensor]:
    window = max(filter(None, model.kept_windows.values()), default=0)
    length = _PREFIX_TOKENS + (window if window <= _LONGEST_WINDOW else 0)
    if positions := getattr(model.config, "max_position_embeddings", None):
        length = max(1, min(length, positions - max(_TAIL_TOKENS) - _NEW_TOKENS))
    generator = torch.Generator().manual_seed(0)
    prefix, *tails = (
        torch.randint(model.config.vocab_size, (count,), generator=generator, device="cpu")
        for count in (length, *_TAIL_TOKENS)
    )
    return [torch.cat([prefix, tail]) for tail in tails]
