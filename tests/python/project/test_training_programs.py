"""The training benchmark compares like with like, and the GRPO example learns."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import models
from support.machine import needs_model

from benchmarks import training


def test_the_benchmarks_steps_have_the_same_gradients():
    steps = training.model_steps(models.build("llama").train(), training.Groups(2, 20, 3, 4))
    for name in ("hf.logprobs", "hf.enable"):
        torch.testing.assert_close(steps[name](), steps["stock"]())


@pytest.mark.default_kernels
def test_the_benchmark_times_every_recipe(device):
    groups = training.Groups(2, 128, 2, 64)
    assert groups.tree().parents.tolist() == [-1, 0, 0, -1, 3, 3]
    steps = training.attention_steps(groups, (4, 2, 64), "float32", device)
    assert training.median_seconds(steps, device, rounds=1).keys() >= {"cascadekv", "copies"}


@needs_model
def test_the_examples_reward_rises():
    example = Path(__file__).parents[3] / "examples" / "grpo.py"
    printed = subprocess.run(
        [sys.executable, example, "--steps", "7"], capture_output=True, text=True, check=True
    )
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", printed.stdout)]
    assert rewards[-1] > rewards[0] + 0.2  # Both steps have the same prompt.
