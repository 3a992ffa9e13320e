"""A KVCache's books and pool survive interrupts and failures, and its memory follows what it holds."""

import copy
import gc
import random
import signal
import time

import cascadekv as ck
import numpy as np
import pytest
import torch
from support.caches import Mirror, qkv, small_cache
from support.processes import output_of

pytestmark = pytest.mark.default_kernels


def test_a_dropped_handle_frees_its_pages(data):
    cache = small_cache(data.device, page_size=4)
    root = cache.create()
    step = cache.extend([root], [10])
    children = cache.fork(root, 3)
    step = cache.extend(children, [1, 1, 1])
    assert cache.pages_used == 6
    del children
    assert (cache.pages_used, cache.pages_saved) == (3, 0)
    del root, step
    assert cache.pages_used == 0


def test_a_step_outlives_the_handles_of_its_sequences(data):
    mirror = Mirror(data)
    large = mirror.create()
    mirror.extend([large], [400])
    step = mirror.cache.extend([mirror.cache.create()], [9])
    mirror.free(large)  # The pool would shrink, and move the step's pages.
    q, k, v = qkv(data, 9)
    assert torch.allclose(step.attend(0, q, k, v), ck.attention(q, k, v, causal=True), atol=1e-5)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_handle_is_a_fork(data, duplicate):
    mirror = Mirror(data)
    sequence = mirror.create()
    mirror.extend([sequence], [10])
    twin = duplicate(sequence)
    assert (mirror.cache.length(twin), mirror.cache.pages_saved) == (10, 3)
    mirror.cache.free(twin)
    mirror.extend([mirror.create(), sequence], [20, 1])
    mirror.check_counts()


def test_the_pool_shrinks_round_the_sequences_that_remain(data):
    mirror = Mirror(data)
    document = mirror.create()
    mirror.extend([document], [26])
    questions = mirror.fork(document, 128)
    mirror.extend(questions, [9] * 128)
    assert mirror.cache.pages_allocated >= 7 + 128 * 3
    for question in questions[:-1]:  # The last has the highest pages, which must move.
        mirror.free(question)
    assert mirror.cache.pages_allocated <= 6 * mirror.cache.pages_used
    mirror.extend([document, questions[-1]], [3, 3])
    mirror.check_counts()
    mirror.free(document), mirror.free(questions[-1])
    assert mirror.cache.pages_allocated == 0


def test_a_pool_of_fixed_size_never_moves(data):
    cache = small_cache(data.device, min_pages=40, max_pages=40)
    sequence = cache.create()
    for action in (lambda: None, lambda: cache.extend([sequence], [640]), lambda: cache.free(sequence)):
        action()
        assert cache.pages_allocated == 40


def test_reserved_room_is_kept_until_it_is_used(data):
    cache = small_cache(data.device)
    cache.free(*cache.fork(cache.create(), 1))
    cache.reserve(100)
    size, sequence = cache.pages_allocated, cache.create()
    for _ in range(100):
        cache.extend([sequence], [16])
        assert cache.pages_allocated == size >= 100


def test_a_failed_extend_keeps_no_memory():
    """The limit on the address space lets some of the layers grow, and not all."""
    script = """
        import resource, cascadekv as ck
        def mapped():
            return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        ck.set_num_threads(1)
        cache = ck.KVCache(layers=32, kv_heads=8, head_dim=128, dtype="float16", device="cpu")
        sequence, ones = cache.create(), np.ones((3, 8, 128), np.float16)
        cache.extend([sequence], [3]).attend(0, ones, ones, 4 * ones)
        before = mapped()
        resource.setrlimit(resource.RLIMIT_AS, (before + 2**31, -1))
        try:
            cache.extend([sequence], [2**16])
        except MemoryError as error:
            print("too little memory" in str(error), mapped() - before < 2**25, cache.length(sequence))
        print(cache.extend([sequence], [1]).attend(0, ones[:1], ones[:1], 8 * ones[:1])[0, 0, 0])
    """
    assert output_of(script) == ["True", "True", "3", "5.0"]


@pytest.mark.only_on("cpu")
def test_interrupts_at_random_moments_leave_every_sequence_intact(data):
    mirror = Mirror(data)
    cache, document = mirror.cache, mirror.create()
    mirror.extend([document], [30])
    q, k, v = qkv(data, 8)

    def work():
        rows = cache.fork(document, 8)
        while True:
            step = cache.extend(rows, [1] * 8)
            step.attend(0, q, k, v), step.attend(1, q, k, v)
            cache.free(rows.pop(0))
            rows += cache.fork(rows[0], 1)
            cache.truncate(rows[0], min(31, cache.length(rows[0])))

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    moments = random.Random(0)
    try:
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 1e-3))
                work()
            except KeyboardInterrupt:
                pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    gc.collect()
    mirror.check_counts()
    mirror.extend([document, *mirror.fork(document, 2)], [1, 2, 3])


def test_extend_takes_no_longer_for_longer_sequences():
    def seconds(tokens):
        cache = ck.KVCache(layers=1, kv_heads=1, head_dim=1, dtype="float16", device="cpu")
        root, times = cache.create(), []
        cache.extend([root], [tokens])
        rows, counts = cache.fork(root, 4000), np.ones(4000, np.int32)
        for _ in range(20):
            start = time.thread_time()
            cache.extend(rows, counts)
            times.append(time.thread_time() - start)
        return min(times)

    assert seconds(32768) < 2 * seconds(16)
