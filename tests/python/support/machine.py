"""The devices that this machine has, and what the environment asks of them."""

import functools
import os

import cascadekv as ck
import pytest
import torch

DEVICES = ("cpu", "cuda", "vulkan")
REQUIRED = {name.strip() for name in os.environ.get("CASCADEKV_TEST_REQUIRE", "").split(",")} - {""}

needs_model = pytest.mark.skipif(
    os.environ.get("CASCADEKV_TEST_MODEL") != "1", reason="CASCADEKV_TEST_MODEL=1 downloads and runs SmolLM2"
)


def takes_subset(device):
    """Whether the test data is on the host."""
    return device != "cuda" and os.environ.get("CASCADEKV_TEST_FULL") != "1"


@functools.cache
def _find(device):
    return next((found for found in ck.devices() if found.name in (device, f"{device}:0")), None)


def kernel_families(device):
    """Empty if the device is absent."""
    return found.capabilities if (found := _find(device)) else ()


def is_gpu(device):
    return bool((found := _find(device)) and found.is_gpu)


@functools.cache
def why_absent(device):
    """None if tests can run on the device."""
    if not kernel_families(device):
        return "; ".join(reason for name, reason in ck._core.missing_backends() if name.startswith(device))
    if device == "cuda" and not torch.cuda.is_available():
        return "the tests hold their data in torch, and this torch cannot use the GPU"
    return None
