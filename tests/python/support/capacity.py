"""Steps over one set of arrays, for a plan with a capacity."""

import dataclasses

import cascadekv as ck

from . import steps

CAPACITY = ck.Capacity(requests=80, rows=128, table_entries=4000)
POOL_PAGES = 400


def random_step(data, like, requests):
    """Another forest over the same arrays. Requests branch from an earlier one, at any page."""
    paths = []
    for _ in range(requests):
        stem = data.choice(*paths) if paths else []
        stem = stem[: data.choice(min(len(stem), 40), data.rng.integers(40))]
        paths.append([*stem, *data.rng.integers(POOL_PAGES, size=data.choice(1, 2, 10))])
    lengths = [16 * len(path) - data.rng.integers(16) for path in paths]
    q_lens = [data.choice(1, 0, 1) if index else data.choice(1, 45) for index in range(requests)]
    return step_of(like, steps.csr_table(paths, lengths, 16), q_lens)


def step_of(like, table, q_lens):
    return dataclasses.replace(like, table=table, planning=like.planning | {"q_lens": q_lens})


def first_step(data, dtype="float16"):
    q = data.normal(CAPACITY.rows, 8, 128, dtype=dtype)
    k, v = (data.normal(POOL_PAGES, 16, 2, 128, dtype=dtype) for _ in "kv")
    return steps.Step(data, q, k, v, steps.csr_table([[0]], [3], 16), "NHD", {"q_lens": [1], "causal": True})


def run(plan, step):
    return plan.run(*step.arrays, return_lse=True, out=step.data.nan_state(step.q.shape, step.q.dtype))
