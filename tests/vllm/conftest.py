"""These tests need the environment that `make test-vllm` sets up."""

import os
import sys

# vLLM would report its usage, and find its own address by a socket to an outside host.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
# The engine runs in its caller's process, on one core.
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
os.environ.update(CUDA_VISIBLE_DEVICES="-1", VLLM_CACHE_ROOT=os.path.join(sys.prefix, "cache"))
os.environ.update(PYTHONPATH=os.path.dirname(__file__))  # Where vLLM's processes find cpu_platform.

import functools

import pytest

pytest.register_assert_rewrite("engines")

import engines  # noqa: E402
import tiny_models  # noqa: E402


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From the name of a tiny model to its folder."""
    return functools.cache(lambda name: tiny_models.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def stock(tiny):
    """From the name of a tiny model to what vLLM's own back end generates with it."""
    return functools.cache(lambda name: engines.generate(tiny(name), None))


@pytest.fixture(scope="session")
def stock_smollm():
    return engines.generate(engines.SMOLLM, None, engines.stories())
