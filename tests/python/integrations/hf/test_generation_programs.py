"""The generation benchmark and examples, run as a user runs them."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.machine import needs_model

ROOT = Path(__file__).parents[4]


def output_of(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


@pytest.mark.default_kernels
def test_the_benchmark_agrees_with_the_stock_recipe(device):
    options = ["--model=tiny", "--dtype=float32", "--cases=1x80", "--recipes=static", "--new-tokens=3"]
    rows = [
        line.split("|") for line in output_of("-m", "benchmarks.generation", "--device", device, *options)
    ]
    assert [row[1].strip() for row in rows[-2:]] == ["cascadekv", "static"]
    assert all(float(row[4]) > 0 and float(row[6]) < 1e-4 for row in rows[-2:])


@needs_model
def test_best_of_n_ranks_its_samples():
    _, *answers = output_of("examples/best_of_n.py", "--samples", "4")
    scores = [float(line.split()[0]) for line in answers]
    assert len(set(answers)) == 4
    assert scores == sorted(scores, reverse=True)


@needs_model
def test_every_document_question_is_answered():
    answers = [line for line in output_of("examples/document_questions.py") if line.startswith("A: ")]
    assert len(set(answers)) == 5


@pytest.mark.default_kernels
def test_the_jobs_benchmark_times_each_way(device):
    shapes, ways = ["tiny", "tiny-qwen3.5", "tiny-gemma-4"], ["stock", "stock-copies", "generate", "sampler"]
    options = ["--models", *shapes, "--ways", *ways, "--dtype=float32", "--jobs=rollouts", "--divide=12"]
    lines = output_of("-m", "benchmarks.generation.jobs", "--device", device, *options)
    rows = [line.split("|") for line in lines[-12:]]
    assert [row[2].strip() for row in rows] == ways * 3
    assert all(float(row[4]) > 0 for row in rows)


@needs_model
def test_the_benchmark_of_uneven_ends_counts_each_ways_tokens():
    lines = output_of("-m", "benchmarks.generation.uneven", "--samples=2", "--new-tokens=3", "--rounds=1")
    assert [2 <= int(line.split("|")[3]) <= 6 for line in lines[-4:]] == [True] * 4


@needs_model
def test_the_tree_search_lengthens_its_story_each_turn():
    first, second = output_of("examples/tree_search.py", "--turns", "2", "--branches", "2", "--kept", "1")
    first, second = (line.partition("  ")[2][1:-1] for line in (first, second))
    assert second.startswith(first)
    assert len(second) > len(first) > 0
