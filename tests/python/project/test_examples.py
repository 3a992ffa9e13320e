"""The serving loop, and the SmolLM2 example on arrays of the form that it saves."""

import re
import subprocess
import sys
from pathlib import Path

import cascadekv
import numpy as np
import pytest
from support.machine import needs_model

EXAMPLE = Path(__file__).parents[3] / "examples" / "smollm.py"


def run_example(*arguments, program=EXAMPLE):
    return subprocess.run([sys.executable, program, *arguments], capture_output=True, text=True)


def random_layer(text_tokens):
    rng = np.random.default_rng(0)
    q_lens = np.array([5, 1, 18])
    text_k, text_v = rng.standard_normal((2, text_tokens, 3, 64), np.float32)
    k, v = rng.standard_normal((2, q_lens.sum(), 3, 64), np.float32)
    q = rng.standard_normal((q_lens.sum(), 9, 64), np.float32)
    questions = [slice(end - count, end) for end, count in zip(q_lens.cumsum(), q_lens, strict=True)]
    out = [
        cascadekv.reference.attention(
            q[rows], np.vstack([text_k, k[rows]]), np.vstack([text_v, v[rows]]), causal=True
        )
        for rows in questions
    ]
    return {
        "text_k": text_k,
        "text_v": text_v,
        "q": q,
        "k": k,
        "v": v,
        "out": np.vstack(out),
        "q_lens": q_lens,
    }


@pytest.mark.default_kernels
@pytest.mark.parametrize("text_tokens", [96, 103])
def test_saved_arrays_are_reproduced(device, text_tokens, tmp_path):
    np.savez(tmp_path / "layer.npz", **random_layer(text_tokens))
    result = run_example("--load", tmp_path / "layer.npz", "--device", device)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": ok.") == 4


@pytest.mark.default_kernels
@pytest.mark.only_on("cpu", "cuda")
def test_the_serving_loop_matches_the_reference(device):
    result = run_example("--device", device, program=EXAMPLE.with_name("serving_loop.py"))
    assert result.returncode == 0, result.stdout + result.stderr
    events, traffic, verdict = result.stdout.splitlines()
    assert all(int(count) >= 10 for count in re.findall(r"\d+", events)), events
    read, unshared = map(float, re.findall(r"[\d.]+", traffic))
    assert read <= unshared
    assert verdict.endswith(": ok")


def test_one_wrong_row_is_a_mismatch(tmp_path):
    layer = random_layer(40)
    layer["out"][2, 4] *= 1.05
    np.savez(tmp_path / "layer.npz", **layer)
    result = run_example("--load", tmp_path / "layer.npz")
    assert result.returncode == 1
    assert result.stdout.count("prefill of the questions: MISMATCH") == 2
    assert result.stdout.count("decode of their last tokens: ok") == 2


@needs_model
def test_the_model_is_reproduced(tmp_path):
    recorded = run_example("--save", tmp_path / "layer.npz")
    assert recorded.returncode == 0, recorded.stdout + recorded.stderr
    assert recorded.stdout.startswith("16 questions")
    assert run_example("--load", tmp_path / "layer.npz").stdout == recorded.stdout
