"""The devices that this machine has, and what the environment asks of them."""

import functools
import os

import cascadekv as ck
import torch

DEVICES = ("cpu", "cuda")
REQUIRED = {name.strip() for name in os.environ.get("CASCADEKV_TEST_REQUIRE", "").split(",")} - {""}


def takes_subset(device):
    return device == "cpu" and os.environ.get("CASCADEKV_TEST_FULL") != "1"


@functools.cache
def kernel_families(device):
    """Empty if the device is absent."""
    return next((found.capabilities for found in ck.devices() if found.name in (device, f"{device}:0")), ())


@functools.cache
def why_absent(device):
    """None if tests can run on the device."""
    if not kernel_families(device):
        return "; ".join(reason for name, reason in ck._core.missing_backends() if name.startswith(device))
    if device == "cuda" and not torch.cuda.is_available():
        return "the tests hold their data in torch, and this torch cannot use the GPU"
    return None
