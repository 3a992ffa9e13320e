"""`merge_across` over gloo on loopback and over NCCL, against attention in one process."""

import math
import os
import subprocess
import sys
from pathlib import Path

import cascadekv as ck
import pytest
import torch
import torch.distributed as dist
from cascadekv.distributed import merge_across
from support.accuracy import expect_attention, same_bits
from support.data import Data
from support.streams import returns_before_the_gpu

ROOT = Path(__file__).parents[4]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
#: Where the shards of 200 keys meet. Some shards are empty.
CUTS = {2: [[0, 120, 200], [0, 0, 200]], 4: [[0, 70, 70, 171, 200], [0, 0, 0, 0, 200]]}


def problems():
    data = Data("cpu", 0)
    yield data.dense(rows=1, heads=(3, 1)), {}
    yield data.dense(rows=17, dtype="bfloat16"), {"causal": True}
    yield data.dense(rows=3, dim=33, dtype="float32", batch=(2,)), {"causal": True, "lse_base": "2"}
    yield data.dense(rows=0), {}


def run_rank(rank, ranks, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    results = []
    for cuts in CUTS[ranks]:
        for (q, k, v), options in problems():
            shard = (x[..., cuts[rank] : cuts[rank + 1], :, :] for x in (k, v))
            causal, base = options.get("causal") and rank == ranks - 1, options.get("lse_base", "e")
            own = ck.attention(q, *shard, causal=causal, lse_base=base, return_lse=True, out_dtype="float32")
            own.out[own.lse == -math.inf] = math.nan  # An empty state's output is never read.
            results.append(tuple(merge_across(own, lse_base=base, out_dtype=q.dtype)))
    torch.save(results, f"{folder}/{rank}.pt")

    state = ck.State(torch.full((1, 2, 4), rank).half(), torch.zeros(1, 2))
    nothing = merge_across(state._replace(lse=state.lse - math.inf))
    assert (nothing.out == 0).all()
    assert (nothing.lse == -math.inf).all()
    with pytest.raises(ValueError, match="another differs"):
        merge_across(ck.State(*(part[:, : 1 + rank % 2] for part in state)))
    with pytest.raises(ValueError, match="another differs"):
        merge_across(state, lse_base="2" if rank == 1 else "e")
    with pytest.raises(ValueError, match="another differs"):  # Equal sizes, in other shapes.
        merge_across(Data("cpu", 0).state(*((2, 3) if rank == 0 else (3, 2)), 2, 4))
    ends = dist.new_group([0, ranks - 1])
    if rank in (0, ranks - 1):
        assert same_bits(merge_across(state, ends).out, torch.full((1, 2, 4), (ranks - 1) / 2).half())
    else:
        with pytest.raises(ValueError, match=f"rank {rank} is not in the group"):
            merge_across(state, ends)
    dist.barrier()
    dist.destroy_process_group()


def run_python(*arguments):
    search_path = os.pathsep.join(filter(None, sys.path))  # It has `support`, which the ranks import.
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | LOOPBACK | {"PYTHONPATH": search_path},
        timeout=200,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("ranks", CUTS)
def test_every_rank_gets_the_bits_of_the_whole(ranks, tmp_path):
    run_python(__file__, ranks, tmp_path)
    first, *others = (torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks))
    for (arrays, options), state in zip([*problems()] * len(CUTS[ranks]), first, strict=True):
        assert state[0].dtype == arrays[0].dtype
        expect_attention(*arrays, **options).check(state)
    assert all(same_bits(tuple(results), tuple(first)) for results in others)


@pytest.mark.default_kernels
@pytest.mark.only_on("cpu", "cuda")
def test_the_example_runs_under_torchrun(device):
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    launcher = (
        "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    )
    example = ROOT / "examples" / "sharded_context.py"
    output = run_python(
        *launcher.split(), f"--nproc-per-node={ranks}", example, "--device", device, "--tokens=300"
    )
    assert output.count(f"on {ranks} ranks: error") == 3


@pytest.mark.default_kernels
@pytest.mark.only_on("cuda")
def test_one_nccl_rank(data, tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        arrays = data.dense()
        state = ck.attention(*arrays, return_lse=True, out_dtype="float32")
        expect_attention(*arrays).check(merge_across(state, out_dtype="float16"))
        assert returns_before_the_gpu(lambda: merge_across(state))

        def other_rank_differs(extremes, *_):
            extremes[0] += 1

        monkeypatch.setattr(dist, "all_reduce", other_rank_differs)
        with pytest.raises(ValueError, match="another differs"):
            merge_across(state)
    finally:
        dist.destroy_process_group()


def test_bad_states_are_refused_before_anything_is_sent():
    out, lse = Data("cpu", 0).state(2, 3, 8)
    for error, message, state, options in [
        (TypeError, "state is a Tensor", out, {}),
        (TypeError, "two torch tensors", (out.numpy(), lse.numpy()), {}),
        (TypeError, "dtypes float16 and float16", (out, lse.half()), {}),
        (ValueError, r"shapes \[2, 3, 8\] and \[3, 2\]", (out, lse.T), {}),
        (ValueError, "requires grad", (out.clone().requires_grad_(), lse), {}),
        (TypeError, "out_dtype is int8", (out, lse), {"out_dtype": "int8"}),
        (ValueError, "lse_base is 2", (out, lse), {"lse_base": 2}),
        (ValueError, "no process group", (out, lse), {}),
    ]:
        with pytest.raises(error, match=f"merge_across: .*{message}"):
            merge_across(state, **options)


if __name__ == "__main__":  # Forking from a fresh process imports torch once for all ranks.
    count = int(sys.argv[1])
    torch.multiprocessing.start_processes(run_rank, (count, sys.argv[2]), count, start_method="fork")
