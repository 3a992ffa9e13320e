"""The benchmark, shrunk to a few seconds."""

import json
import re
import subprocess
import sys
from pathlib import Path

from engines import OPTIONS

from benchmarks.vllm.__main__ import _logits_agree


def test_the_second_run_compares_times_and_logits(tmp_path):
    engine = json.dumps({**OPTIONS, "max_model_len": 640, "max_num_seqs": 16})
    options = ["--model=tiny", "--shrink=64", "--rounds=1", f"--engine={engine}", f"--output={tmp_path}"]
    for side in ("stock", "cascadekv"):
        command = [sys.executable, "-m", "benchmarks.vllm", side, *options]
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert len(re.findall(r"^\| [\w-]+ (\| [\d.]+ ){4}\|$", printed, re.MULTILINE)) == 5
    assert "CPUAttentionBackend" in printed
    assert "CascadeKVBackend" in printed

    # A request repeats one token, so only its attention tells these steps apart.
    stock, ours = (json.loads((tmp_path / f"{side}.json").read_text()) for side in ("stock", "cascadekv"))
    ours["logits"][0][2] = ours["logits"][0][3]
    assert not _logits_agree(stock, ours)


def test_the_jobs_benchmark_sets_vllm_beside_the_sampler():
    engine = json.dumps({**OPTIONS, "max_model_len": 640, "max_num_seqs": 16})
    options = ["--models=tiny", "--device=cpu", "--dtype=float32", "--ways=sampler", "--divide=64"]
    command = [sys.executable, "-m", "benchmarks.generation.jobs", *options, f"--vllm={engine}"]
    *_, peer, ours = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    assert re.fullmatch(r"\| tiny \| vLLM .* \| \|( [\d.]+ \|){5}", peer)
    assert len(re.findall(r"\([\d.]+x\)", ours)) == 5
