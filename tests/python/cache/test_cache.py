"""KVCache: a seeded state machine against a naive model, then limits, refusals and streams."""

import subprocess
import sys

import cascadekv as ck
import numpy as np
import pytest
import torch
from cascadekv._cache import pool as pool_module
from cascadekv._cache import step as step_module
from support import frameworks, streams
from support.accuracy import expect_attention
from support.data import DTYPES

LAYERS, Q_HEADS, KV_HEADS, DIM = 2, 4, 2, 64
#: Powers of two, so that dividing by them rounds nothing. The smallest saturates some keys.
FLOAT8 = {"kv_dtype": "float8_e4m3fn", "k_scale": [[2.0, 2.0], [2.0**-7, 0.5]], "v_scale": 0.25}


class Mirror:
    """A cache beside a model that keeps each sequence whole: `[tokens, layers, 2, kv_heads, dim]`.

    The model names each page by an object. It knows nothing of ids, counts or free lists.
    """

    def __init__(self, data, dtype="float32", page_size=4, max_pages=None, is_float8=False):
        self.data, self.dtype, self.page_size, self.max_pages = data, dtype, page_size, max_pages
        shape = {"layers": LAYERS, "kv_heads": KV_HEADS, "head_dim": DIM}
        self.scales = data.tensor(FLOAT8["k_scale"]) if is_float8 else None
        self.cache = ck.KVCache(
            **shape,
            **(FLOAT8 if is_float8 else {}),
            dtype=dtype,
            device=data.device,
            page_size=page_size,
            max_pages=max_pages,
        )
        self.tokens, self.pages = {}, {}

    def create(self):
        sequence = self.cache.create()
        self.tokens[sequence], self.pages[sequence] = self.new_tokens(0), []
        return sequence

    def fork(self, sequence, n):
        children = self.cache.fork(sequence, n)
        assert len(children) == n
        for child in children:
            self.tokens[child], self.pages[child] = self.tokens[sequence], self.pages[sequence]
        return children

    def truncate(self, sequence, length):
        self.cache.truncate(sequence, length)
        self.tokens[sequence] = self.tokens[sequence][:length]
        self.pages[sequence] = self.pages[sequence][: -(-length // self.page_size)]

    def free(self, sequence):
        self.cache.free(sequence)
        del self.tokens[sequence], self.pages[sequence]

    def new_tokens(self, count):
        return self.data.normal(count, LAYERS, 2, KV_HEADS, DIM, dtype=self.dtype)

    def pages_after(self, sequences, counts):
        pages = dict(self.pages)
        for sequence, count in zip(sequences, counts, strict=True):
            own, length = list(pages.pop(sequence)), len(self.tokens[sequence])
            if count and length % self.page_size and any(own[-1] in other for other in pages.values()):
                own[-1] = object()
            pages[sequence] = own + [
                object() for _ in range(-(-(length + count) // self.page_size) - len(own))
            ]
        return pages

    def extend(self, sequences, counts, windows=(None, None), **options):
        """Checks every layer's attention. Returns whether the tokens fitted."""
        pages = self.pages_after(sequences, counts)
        if self.max_pages and len(set().union(*pages.values())) > self.max_pages:
            with pytest.raises(MemoryError, match=f"KVCache.extend: .* max_pages is {self.max_pages}"):
                self.cache.extend(sequences, counts)
            return False
        step = self.cache.extend(sequences, counts)
        self.pages = pages
        new = self.new_tokens(sum(counts))
        for sequence, part in zip(sequences, new.split(counts), strict=True):
            self.tokens[sequence] = torch.cat([self.tokens[sequence], part])
        for layer, window in enumerate(windows):
            q = self.data.normal(sum(counts), Q_HEADS, DIM, dtype=self.dtype)
            out = step.attend(layer, q, new[:, layer, 0], new[:, layer, 1], window=window, **options)
            for sequence, rows, actual in zip(sequences, q.split(counts), out.split(counts), strict=True):
                if len(rows):
                    k, v = self.stored(sequence, layer)
                    expect_attention(rows, k, v, causal=True, window=window, **options).check(actual)
        return True

    def stored(self, sequence, layer):
        k, v = self.tokens[sequence][:, layer].unbind(1)
        if self.scales is None:
            return k, v
        return rounded(k, self.scales[layer, :, None]), rounded(v, FLOAT8["v_scale"])

    def check_counts(self):
        assert [self.cache.length(s) for s in self.tokens] == [len(t) for t in self.tokens.values()]
        assert self.cache.pages_used == len(set().union(*self.pages.values()))
        assert self.cache.pages_used + self.cache.pages_saved == sum(map(len, self.pages.values()))


def rounded(values, scale):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def small_cache(device, **options):
    shape = {"layers": LAYERS, "kv_heads": KV_HEADS, "head_dim": DIM, "dtype": "float32"}
    return ck.KVCache(**{**shape, "device": device, **options})


def qkv(data, rows, dtype="float32"):
    return data.dense(rows, rows, (Q_HEADS, KV_HEADS), DIM, dtype)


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
def test_a_float8_layer_keeps_its_first_scales(data):
    cache, (q, k, v) = small_cache(data.device, kv_dtype=torch.float8_e4m3fn), qkv(data, 9)
    sequence, each = cache.create(), data.tensor([2.0**-8, 4.0])
    step = cache.extend([sequence], [4])
    with pytest.raises(ValueError, match="softcap"):
        step.attend(0, q[:4], k[:4], v[:4], k_scale=7, softcap=-1)
    step.attend(0, q[:4], k[:4], v[:4], k_scale=each, v_scale=2.0**-9)
    step.attend(1, q[:4], k[:4], v[:4])
    step, new = cache.extend(cache.fork(sequence, 1), [5]), (q[4:], k[4:], v[4:])
    for layer in range(2):
        with pytest.raises(ValueError, match=f"Step.attend: v_scale is 3.0, but layer {layer} has"):
            step.attend(layer, *new, v_scale=3)
    expected = expect_attention(q[4:], rounded(k, each[:, None]), rounded(v, 2.0**-9), causal=True)
    expected.check(step.attend(0, *new))
    expected.check(step.attend(0, *new, k_scale=each.clone()))
    expect_attention(q[4:], rounded(k, 1), rounded(v, 1), causal=True).check(step.attend(1, *new))


@pytest.mark.default_kernels
def test_one_plan_for_each_window_serves_all_layers_and_steps(data, monkeypatch):
    made, updated, update = [], [], ck.Plan.update
    monkeypatch.setattr(step_module, "plan", lambda *a, **k: made.append(k["window"]) or ck.plan(*a, **k))
    monkeypatch.setattr(ck.Plan, "update", lambda *a, **k: updated.append(1) or update(*a, **k))
    cache = small_cache(data.device, layers=6)
    sequence = cache.create()
    for _ in range(3):
        step = cache.extend([sequence], [2])
        for layer in range(6):
            step.attend(layer, *qkv(data, 2), window=3 if layer % 2 else None)
    assert (made, len(updated)) == ([None, 3], 4)


@pytest.mark.default_kernels
def test_memory_that_runs_out_while_growing_loses_nothing(data, monkeypatch):
    mirror = Mirror(data)
    root = mirror.create()
    mirror.extend([root], [10])
    child = mirror.fork(root, 1)[0]
    granted = []

    def one_layer_only(*arguments):
        if len(granted) == 2:
            raise MemoryError
        granted.append(arguments)
        return ck.empty(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(pool_module, "empty", one_layer_only)
        with pytest.raises(MemoryError, match=r"KVCache\.extend: .* too little memory"):
            mirror.cache.extend([root, child], [100, 1])
    mirror.check_counts()
    mirror.extend([root, child], [1, 1])
    mirror.extend([root, child], [100, 1])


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
        (ValueError, "heads = a multiple of 2", (0, q[:, :3], k, v), {}),
        (ValueError, r"k has shape \[3, 4, 64\]", (0, q, q, v), {}),
        (TypeError, "v has dtype float16", (0, q, k, v.half()), {}),
        (TypeError, "k is None", (0, q, None, v), {}),
        (ValueError, "window is 0", (0, q, k, v), {"window": 0}),
        (TypeError, "'layout'", (0, q, k, v), {"layout": "HND"}),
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
    spare = cache.create()
    cache.extend([spare], [1000])  # Only growing waits.
    cache.free(spare)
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
