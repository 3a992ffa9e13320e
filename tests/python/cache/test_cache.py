"""KVCache: a seeded state machine against a naive model, then limits, refusals and streams."""

import subprocess
import sys

import cascadekv as ck
import numpy as np
import pytest
import torch
from support import frameworks, streams
from support.accuracy import expect_attention
from support.caches import FLOAT8, LAYERS, Q_HEADS, Mirror, qkv, rounded, small_cache
from support.data import DTYPES


@pytest.mark.default_kernels
@pytest.mark.parametrize("dtype", [*DTYPES, "float8"])
@pytest.mark.parametrize(("page_size", "max_pages"), [(1, None), (3, 40), (16, None), (16, 12)])
def test_state_machine(data, dtype, page_size, max_pages):
    is_float8 = dtype == "float8"
    mirror, rng = Mirror(data, "float16" if is_float8 else dtype, page_size, max_pages, is_float8), data.rng
    fitted = []
    for _ in range(200):
        live = list(mirror.tokens)
        action = data.choice("create", "fork", "fork", "truncate", "free", "free", *["extend"] * 5)
        if not live or (action == "create" and len(live) < 10):
            mirror.create()
        elif action == "fork" and len(live) < 10:
            mirror.fork(data.choice(*live), int(rng.integers(4)))
        elif action == "truncate":
            sequence = data.choice(*live)
            mirror.truncate(sequence, int(rng.integers(len(mirror.tokens[sequence]) + 1)))
        elif action == "extend":
            chosen = [live[i] for i in rng.permutation(len(live))[: rng.integers(1, 7)]]
            counts = [data.choice(0, 1, 1, 1, 2, 5, 16, 37) for _ in chosen]
            fitted.append(
                mirror.extend(chosen, counts, [data.choice(None, None, 1, 20) for _ in range(LAYERS)])
            )
        else:
            mirror.free(data.choice(*live))
        mirror.check_counts()
    assert any(fitted)
    assert all(fitted) == (max_pages is None)
    for sequence in list(mirror.tokens):
        mirror.free(sequence)
    assert (mirror.cache.pages_used, mirror.cache.pages_saved) == (0, 0)


def test_forks_share_every_full_page(data):
    mirror = Mirror(data, "float16", page_size=16)
    root = mirror.create()
    mirror.extend([root], [16 * 20 + 5])
    children = mirror.fork(root, 8)
    assert (mirror.cache.pages_used, mirror.cache.pages_saved) == (21, 8 * 21)
    mirror.extend(children, [1] * 8, scale=0.1, softcap=5.0, sinks=data.normal(Q_HEADS, dtype="float32"))
    assert (mirror.cache.pages_used, mirror.cache.pages_saved) == (21 + 8, 8 * 20)
    mirror.extend([root], [1])
    assert mirror.cache.pages_used == 21 + 8


@pytest.mark.default_kernels
@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("a later extend", lambda cache, sequence: cache.extend([], [])),
        ("a fork", lambda cache, sequence: cache.fork(sequence, 1)),
        (".* truncated", lambda cache, sequence: cache.truncate(sequence, 1)),
        (".* freed", lambda cache, sequence: cache.free(sequence)),
    ],
    ids=["extend", "fork", "truncate", "free"],
)
def test_a_stale_step_is_refused(data, cause, change):
    cache = small_cache(data.device)
    sequence = cache.create()
    step = cache.extend([sequence], [3])
    change(cache, sequence)
    with pytest.raises(ValueError, match=f"Step.attend: the step is stale after {cause}"):
        step.attend(0, *qkv(data, 3))


@pytest.mark.default_kernels
def test_a_step_outlives_refused_calls_and_changes_to_other_sequences(data):
    cache = small_cache(data.device, max_pages=2)
    sequence, other = cache.create(), cache.create()
    step = cache.extend([sequence], [3])
    cache.free(cache.fork(other, 1)[0])
    with pytest.raises(MemoryError):
        cache.extend([sequence], [99])
    q, k, v = qkv(data, 3)
    for error, message, arguments, options in [
        (ValueError, "layer is 2, expected 0 to 1", (2, q, k, v), {}),
        (ValueError, r"q has shape \[2, 4, 64\]", (0, q[:2], k, v), {}),
        (ValueError, "q_heads is 3, expected a multiple of kv_heads, 2", (0, q[:, :3], k, v), {}),
        (ValueError, r"k has shape \[3, 4, 64\]", (0, q, q, v), {}),
        (TypeError, "v has dtype float16", (0, q, k, v.half()), {}),
        (TypeError, "k is None", (0, q, None, v), {}),
        (ValueError, "window is 0", (0, q, k, v), {"window": 0}),
        (ValueError, "layout is given", (0, q, k, v), {"layout": "HND"}),
        (ValueError, "sinks", (0, q, v, k), {"sinks": q[0, 0]}),
    ]:
        with pytest.raises(error, match=message):
            step.attend(*arguments, **options)
    expect_attention(q, k, v, causal=True).check(step.attend(0, q, k, v, return_lse=True))


@pytest.mark.default_kernels
def test_tokens_that_were_never_stored_are_never_read(data):
    mirror = Mirror(data)
    cache, root = mirror.cache, mirror.create()
    mirror.extend([root], [6])
    cache.extend([root], [3]).attend(0, *qkv(data, 3))
    (child,) = cache.fork(root, 1)
    for sequence in (root, child):
        with pytest.raises(ValueError, match="never stored in layer 1"):
            cache.extend([sequence], [1]).attend(1, *qkv(data, 1))
    cache.free(child)
    cache.truncate(root, 6)
    mirror.extend([root], [2])
    mirror.check_counts()


def test_bad_sequences_and_counts_are_refused():
    cache = small_cache("cpu")
    sequence, freed = cache.create(), cache.create()
    cache.extend([sequence], [5])
    cache.free(freed)
    for error, message, call in [
        (ValueError, "length: sequence has been freed", lambda: cache.length(freed)),
        (ValueError, "free: sequence has been freed", lambda: cache.free(freed)),
        (ValueError, r"sequences\[1\] has been freed", lambda: cache.extend([sequence, freed], [1, 1])),
        (ValueError, "another cache", lambda: cache.fork(small_cache("cpu").create(), 1)),
        (TypeError, "sequence is 0", lambda: cache.truncate(0, 0)),
        (TypeError, "expected a list", lambda: cache.extend(sequence, [1])),
        (ValueError, r"repeats sequences\[0\]", lambda: cache.extend([sequence] * 2, [1, 1])),
        (ValueError, "counts has 2 entries", lambda: cache.extend([sequence], [1, 1])),
        (ValueError, r"counts\[0\] is -1", lambda: cache.extend([sequence], [-1])),
        (TypeError, "counts has dtype float64", lambda: cache.extend([sequence], [1.0])),
        (ValueError, "length is 6, expected 0 to 5", lambda: cache.truncate(sequence, 6)),
        (ValueError, "n is -1", lambda: cache.fork(sequence, -1)),
        (TypeError, "KVCache: dtype is int32", lambda: small_cache("cpu", dtype="int32")),
        (TypeError, "give it as kv_dtype", lambda: small_cache("cpu", dtype="float8_e4m3fn")),
        (TypeError, "KVCache: kv_dtype is float16", lambda: small_cache("cpu", kv_dtype="float16")),
        (ValueError, "a scale is given for pages of float32", lambda: small_cache("cpu", v_scale=2)),
        (ValueError, "KVCache: k_scale holds 0", lambda: small_cache("cpu", **FLOAT8 | {"k_scale": [1, 0]})),
        (ValueError, r"v_scale has shape \[3\]", lambda: small_cache("cpu", **FLOAT8 | {"v_scale": [1] * 3})),
        (TypeError, "v_scale is 'max'", lambda: small_cache("cpu", **FLOAT8 | {"v_scale": "max"})),
        (ValueError, "KVCache: head_dim is 513", lambda: small_cache("cpu", head_dim=513)),
        (ValueError, "KVCache: max_pages is 0", lambda: small_cache("cpu", max_pages=0)),
        (ValueError, "min_pages is 3, expected 0 to 2", lambda: small_cache("cpu", min_pages=3, max_pages=2)),
        (TypeError, "e5m2', expected float8_e4m3fn or", lambda: small_cache("cpu", kv_dtype="float8_e5m2")),
        (ValueError, "KVCache: .*tpu", lambda: small_cache("tpu")),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert (cache.length(sequence), cache.pages_used, cache.pages_saved) == (5, 1, 0)


@pytest.mark.default_kernels
@pytest.mark.parametrize("kind", ["Array", "foreign"])
def test_other_kinds_of_array(data, kind):
    cache = small_cache(data.device)
    q, k, v = qkv(data, 20)
    out = cache.extend([cache.create()], np.array([20])).attend(1, *frameworks.convert(kind, q, k, v))
    assert isinstance(out, ck.Array)
    expect_attention(q, k, v, causal=True).check(frameworks.to_torch(out))


@pytest.mark.default_kernels
def test_it_needs_no_torch(device):
    script = f"""
import sys, numpy as np, cascadekv as ck
cache = ck.KVCache(layers=1, kv_heads=1, head_dim=8, dtype="float32", device="{device}")
def step(sequences, values):
    v = np.float32(values)[:, None, None] * np.ones((1, 1, 8), np.float32)
    zeros, v = ck.to_device(0 * v, "{device}"), ck.to_device(v, "{device}")
    return cache.extend(sequences, [1] * len(values)).attend(0, zeros, zeros, v).numpy()[:, 0, 0].tolist()
root = cache.create()
print(step([root], [2]), step(cache.fork(root, 2), [4, 8]), "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[2.0] [3.0, 5.0] False\n", result.stderr


@pytest.mark.default_kernels
@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("is_explicit", [False, True])
def test_copies_and_growth_are_ordered_against_a_busy_stream(data, is_explicit):
    cache, side = small_cache("cuda", dtype="float16", layers=1), torch.cuda.Stream()
    q, k, v = qkv(data, 200, "float16")
    torch.cuda.synchronize()
    sequence, outs = cache.create(), []
    for rows in (slice(0, 5), slice(5, 6), slice(6, 200)):
        (sequence,) = cache.fork(sequence, 1)
        step = cache.extend([sequence], [rows.stop - rows.start])
        with torch.cuda.stream(side):
            streams.delay()
            inputs = [x[rows].clone() for x in (q, k, v)]
            if not is_explicit:
                outs.append(step.attend(0, *inputs))
        if is_explicit:
            outs.append(step.attend(0, *inputs, stream=side))
    torch.cuda.synchronize()
    expect_attention(q, k, v, causal=True).check(torch.cat(outs))


@pytest.mark.default_kernels
@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("stream", ["default", "current", "explicit"])
@pytest.mark.parametrize("options", [{}, FLOAT8], ids=["float16", "float8"])
def test_steps_do_not_wait_for_the_gpu_and_stay_in_order(data, stream, options):
    cache = small_cache("cuda", dtype="float16", **options)
    side = torch.cuda.default_stream() if stream == "default" else torch.cuda.Stream()
    problems, outs = [qkv(data, 300, "float16") for _ in range(6)], []

    def fork_and_extend():
        """Each step copies a page that the one before it wrote."""
        sequences, parts = [cache.create()], []
        for rows in (slice(0, 5), slice(5, 6), slice(6, 300)):
            sequences += cache.fork(sequences[-1], 1)
            step = cache.extend(sequences[-1:], [rows.stop - rows.start])
            with torch.cuda.stream(side):
                streams.delay(2)
            with torch.cuda.stream(None if stream == "explicit" else side):
                inputs = (x[rows] for x in problems[len(outs)])
                parts.append(step.attend(1, *inputs, stream=side if stream == "explicit" else None))
        outs.append(parts)
        for sequence in sequences:
            cache.free(sequence)

    assert streams.returns_before_the_gpu(fork_and_extend)
    for (q, k, v), parts in zip(problems, outs, strict=False):
        if options:
            k, v = rounded(k, data.tensor(FLOAT8["k_scale"])[1, :, None]), rounded(v, FLOAT8["v_scale"])
        expect_attention(q, k, v, causal=True).check(torch.cat(parts))
