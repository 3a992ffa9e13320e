"""The CPU's thread pool, and calls from several Python threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cascadekv as ck
import pytest
from support import steps
from support.accuracy import same_bits
from support.frameworks import convert

pytestmark = pytest.mark.default_kernels


@pytest.fixture(autouse=True)
def _restore_settings():
    threads, interval = ck.get_num_threads(), sys.getswitchinterval()
    yield
    ck.set_num_threads(threads)
    sys.setswitchinterval(interval)


@pytest.mark.only_on("cpu")
def test_any_thread_count_runs_old_and_new_plans(data):
    step = steps.mixed(data)
    old, expected = step.plan(), step.expect()
    for count in (1, 7, 3):
        ck.set_num_threads(count)
        assert ck.get_num_threads() == count
        expected.check(old.run(*step.arrays, return_lse=True))
        first = step.run()
        expected.check(first)
        assert same_bits(step.run(), first)


@pytest.mark.parametrize("count", [0, -1, 10**6, 2**40])
def test_thread_count_out_of_range(count):
    before = ck.get_num_threads()
    with pytest.raises(ValueError, match=rf"^set_num_threads: count is {count}"):
        ck.set_num_threads(count)
    assert ck.get_num_threads() == before


@pytest.mark.only_on("cpu")
def test_a_call_releases_the_gil(data):
    """With so long a switch interval, this thread resumes early only if the call gives up the GIL."""
    arrays = convert("numpy", *data.dense(512, 2048))
    results = []
    worker = threading.Thread(target=lambda: results.append(ck.attention(*arrays)))
    ck.set_num_threads(1)
    ck.attention(*(array[:1] for array in arrays))  # A first call may import, which also releases it.
    sys.setswitchinterval(100)
    worker.start()
    resumed_during_the_call = not results
    worker.join()
    assert resumed_during_the_call
    assert len(results) == 1


@pytest.mark.only_on("cpu")
def test_plans_made_on_one_thread_run_side_by_side_on_others(data):
    """They start with one workspace, which each must leave for that of the thread that runs it."""
    problems = [steps.mixed(data) for _ in range(4)]
    plans = [step.plan(share="always", num_splits=3) for step in problems]
    alone = [plan.run(*step.arrays) for plan, step in zip(plans, problems, strict=True)]
    problems[0].expect().check(alone[0])
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda plan, step: plan.run(*step.arrays), plans * 5, problems * 5))
    assert same_bits(tuple(together), tuple(alone * 5))


def test_independent_calls_from_several_threads(data):
    problems = [steps.mixed(data) for _ in range(4)]
    alone = [step.run() for step in problems]
    problems[0].expect().check(alone[0])
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(steps.Step.run, problems * 5))
    assert same_bits(tuple(together), tuple(alone * 5))


def test_one_plan_is_run_and_updated_from_several_threads(data):
    step = steps.mixed(data)
    plan = step.plan(share="always", num_splits=3)
    queries = [data.normal(*step.q.shape) for _ in range(4)]
    alone = [plan.run(q, step.k, step.v) for q in queries]

    def work(q):
        plan.update(step.table, step.planning["q_lens"])
        return plan.run(q, step.k, step.v)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, queries * 5))
    assert same_bits(tuple(together), tuple(alone * 5))
