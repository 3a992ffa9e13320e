"""A seeded differential test: random forests, shapes and options against the reference."""

import itertools
import math

import pytest
from support import steps
from support.data import DTYPES

pytestmark = pytest.mark.also_on_vulkan


def random_requests(data, page_size):
    """Most requests branch from an earlier one, at any page."""
    fresh = itertools.count()
    paths, lengths = [], []
    for _ in range(data.choice(1, 2, 5, 12)):
        path = data.choice(*paths) if paths and data.rng.random() < 0.8 else []
        path = path[: data.choice(len(path), data.rng.integers(len(path) + 1))]
        tokens = data.choice(0, 1, 17, 100, 200) if paths else data.choice(40, 300)
        paths.append([*path, *itertools.islice(fresh, math.ceil(tokens / page_size))])
        lengths.append(max(0, len(paths[-1]) * page_size - int(data.rng.integers(page_size))))
    return paths, lengths


def random_options(data, q):
    shape = (*q.shape[: data.choice(1, 2)], data.choice(1, 5, 150, 700))
    masks = data.flags(*shape), data.normal(*shape, dtype="float32"), data.normal(*shape, dtype=q.dtype)
    return {
        "mask": data.choice(None, None, data.choice(*masks)),
        "sinks": data.choice(None, None, data.normal(q.shape[1], dtype="float32")),
        "scale": data.choice(None, None, None, -(q.shape[2] ** -0.5), 0.0),
        "softcap": data.choice(None, None, None, 2.0),
        "lse_base": data.choice("e", "2"),
        "out_dtype": data.choice(q.dtype, "float32"),
    }


@pytest.mark.parametrize("seed", range(60))
def test_random_forest(data, seed):
    page_size = data.choice(1, 3, 8, 16, 16, 16, 48, 256)
    paths, lengths = random_requests(data, page_size)
    kv_heads, group = data.choice(1, 2, 3), data.choice(1, 1, 2, 4, 5, 7, 8, 16, 130)
    longest = data.choice(1, max(2, 140 // group))
    step = steps.forest(
        data,
        paths,
        lengths,
        page_size=page_size,
        heads=(kv_heads * group, kv_heads),
        dim=data.choice(6, 64, 64, 72, 96, 128, 128, 128, 256, 260),
        dtype=data.choice(*DTYPES, *DTYPES[:2]),
        layout=data.choice("NHD", "HND"),
        q_lens=[longest] + [data.choice(1, 1, 0, min(3, longest), longest) for _ in paths[1:]],
        causal=data.choice(False, True),
        window=data.choice(None, None, None, 1, 17, 200),
    )
    step.check(splits=[data.choice(None, None, 1, 3)], **random_options(data, step.q))
