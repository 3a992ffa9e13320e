"""Reproduces one attention layer of SmolLM2 for 16 questions about one long text, reading the text once.

    python examples/smollm.py --save layer.npz                  # needs torch and transformers
    python examples/smollm.py --load layer.npz --device cuda    # needs only NumPy

The exit status is 1 if a result differs from the model's, or if the text was read more than once.
"""

import argparse
import copy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cascadekv
import numpy as np
from numpy.typing import NDArray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 14
TEXT_TOKENS = 1990
PAGE_SIZE = 16
QUESTIONS = (
    "What is a code block?",
    "Which constructs bind names?",
    "Is a class definition a block?",
    "When is a variable local to a function?",
    "What does the global statement do?",
    "How does nonlocal differ from global?",
    "What is a free variable?",
    "When is NameError raised?",
    "Why would code raise UnboundLocalError rather than NameError?",
    "In what order are scopes searched?",
    "Can a method see the names in its class body?",
    "What is an execution frame?",
    "Does del bind a name?",
    "Where are the builtins found?",
    "What does importing everything from a module bind?",
    "Can you summarize the text in one sentence?",
)

# The model computed in float32, so in float16 most of the difference comes from rounding its Q and K.
MODEL_TOLERANCE = {"float32": 1e-4, "float16": 2e-2}
# The library's own bound, against float64 on the same rounded inputs.
LIBRARY_TOLERANCE = {"float32": 5e-5, "float16": 1e-3}


class Layer(NamedTuple):
    """A layer's arrays after the rotary embedding, `[tokens, heads, dim]`. Questions are back to back."""

    text_k: NDArray[Any]
    text_v: NDArray[Any]
    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    out: NDArray[Any]
    """What the model's own attention gave."""
    q_lens: NDArray[Any]


def record_layer() -> Layer:
    """Runs the model on a chapter of Python's reference manual, then on each question after it."""
    from pydoc_data.topics import topics

    import torch
    import transformers

    calls: list[list[NDArray[Any]]] = []
    own_attention = transformers.AttentionInterface()["sdpa"]

    def recording(module: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        out, weights = own_attention(module, q, k, v, *args, **kwargs)
        if module.layer_idx == LAYER:
            calls.append([x[0].transpose(0, 1).numpy().copy() for x in (q, k, v)] + [out[0].numpy().copy()])
        return out, weights

    transformers.AttentionInterface.register("recording", recording)
    transformers.AttentionMaskInterface.register("recording", transformers.AttentionMaskInterface()["sdpa"])
    model = transformers.AutoModel.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="recording"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    with torch.no_grad():
        text = tokenizer(topics["execmodel"], return_tensors="pt").input_ids[:, :TEXT_TOKENS]
        cache = transformers.DynamicCache(config=model.config)
        model(text, cache=cache)
        for question in QUESTIONS:
            tokens = tokenizer(f"\n\nQuestion: {question}\nAnswer:", return_tensors="pt").input_ids
            model(tokens, cache=copy.deepcopy(cache))

    (_, text_k, text_v, _), *questions = calls
    own_rows = [(q, k[len(text_k) :], v[len(text_v) :], out) for q, k, v, out in questions]
    q, k, v, out = (np.concatenate(parts) for parts in zip(*own_rows, strict=True))
    return Layer(text_k, text_v, q, k, v, out, np.array([len(rows[0]) for rows in own_rows]))


class Cache(NamedTuple):
    k_pages: cascadekv.Array
    v_pages: cascadekv.Array
    table: cascadekv.PageTable
    stored_tokens: int


def fill_cache(layer: Layer, dtype: str, device: str) -> Cache:
    """Stores the text's whole pages once. Each request gets its own copy of the rest, then its question."""
    shared_pages, rest = divmod(len(layer.text_k), PAGE_SIZE)
    shared_tokens = shared_pages * PAGE_SIZE
    own_pages = -(-(rest + layer.q_lens) // PAGE_SIZE)
    pool = np.random.default_rng(0).permutation(shared_pages + own_pages.sum())
    shape = (len(pool), PAGE_SIZE, *layer.k.shape[1:])
    k_pages, v_pages = (cascadekv.empty(shape, dtype, device) for _ in range(2))

    def store(pages: NDArray[Any], k: NDArray[Any], v: NDArray[Any]) -> int:
        slots = (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[: len(k)]
        arrays = (cascadekv.to_device(x, device) for x in (k.astype(dtype), v.astype(dtype), slots))
        cascadekv.append_kv(k_pages, v_pages, *arrays)
        return len(slots)

    text_pages, *question_pages = np.split(pool, shared_pages + np.cumsum(own_pages) - own_pages)
    stored = store(text_pages, layer.text_k[:shared_tokens], layer.text_v[:shared_tokens])
    for pages, end, count in zip(question_pages, np.cumsum(layer.q_lens), layer.q_lens, strict=True):
        k = np.concatenate([layer.text_k[shared_tokens:], layer.k[end - count : end]])
        v = np.concatenate([layer.text_v[shared_tokens:], layer.v[end - count : end]])
        stored += store(pages, k, v)

    # An ordinary page table: only the repeated page ids say that the text is shared.
    table = cascadekv.PageTable(
        indptr=np.cumsum([0, *(shared_pages + own_pages)]),
        indices=np.concatenate([np.concatenate([text_pages, pages]) for pages in question_pages]),
        lengths=len(layer.text_k) + layer.q_lens,
        page_size=PAGE_SIZE,
    )
    return Cache(k_pages, v_pages, table, stored)


def check_step(
    label: str, cache: Cache, q: NDArray[Any], q_lens: NDArray[Any], expected: NDArray[Any]
) -> bool:
    """Attends with `q`, prints how the result compares with the model's, and returns whether it matches."""
    dtype, device = cache.k_pages.dtype, cache.k_pages.device
    kv_heads, dim = cache.k_pages.shape[2:]
    q = q.astype(dtype)
    plan = cascadekv.plan(
        cache.table,
        q_heads=q.shape[1],
        kv_heads=kv_heads,
        head_dim=dim,
        dtype=dtype,
        device=device,
        q_lens=q_lens,
        causal=True,
        share="always",
    )
    out = plan.run(cascadekv.to_device(q, device), cache.k_pages, cache.v_pages).numpy()

    error = (np.linalg.norm(out - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
    k, v = cache.k_pages.numpy(), cache.v_pages.numpy()
    exact, magnitude = (
        cascadekv.reference.paged_attention(q, k, values, cache.table, q_lens=q_lens, causal=True)
        for values in (v, np.abs(v))
    )
    bound_used = (np.abs(out - exact) / (LIBRARY_TOLERANCE[dtype] * magnitude + 1e-6 * magnitude.max())).max()
    found = plan.describe()
    is_read_once = found.bytes_read == cache.stored_tokens * 2 * kv_heads * dim * q.itemsize
    matches = bool(error <= MODEL_TOLERANCE[dtype] and bound_used <= 1 and is_read_once)
    print(
        f"{dtype} {label}: {'ok' if matches else 'MISMATCH'}. Worst row is {error:.1e} from the model's "
        f"and uses {bound_used:.0%} of the float64 bound. Reads {found.bytes_read / 1e6:.1f} MB, "
        f"against {found.bytes_read_unshared / 1e6:.1f} MB without sharing."
    )
    return matches


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help='"cpu" (the default) or "cuda[:n]"')
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--save", type=Path, metavar="FILE", help="store the model's arrays")
    source.add_argument("--load", type=Path, metavar="FILE", help="use stored arrays instead of the model")
    args = parser.parse_args(argv)

    layer = Layer(**np.load(args.load)) if args.load else record_layer()
    if args.save:
        with args.save.open("wb") as file:
            np.savez(file, **layer._asdict())
    print(f"{len(layer.q_lens)} questions after a text of {len(layer.text_k):,} tokens, on {args.device}")

    last_rows = np.cumsum(layer.q_lens) - 1
    steps = {
        "prefill of the questions": (layer.q, layer.q_lens, layer.out),
        "decode of their last tokens": (layer.q[last_rows], np.ones_like(last_rows), layer.out[last_rows]),
    }
    matches = []
    for dtype in MODEL_TOLERANCE:
        cache = fill_cache(layer, dtype, args.device)
        matches += [check_step(label, cache, *step) for label, step in steps.items()]
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
