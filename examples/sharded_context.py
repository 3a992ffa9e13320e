"""A context sharded over several ranks: a causal append, then decoding. Ranks exchange only states.

torchrun --nproc-per-node 4 examples/sharded_context.py [--device cuda]
"""

import argparse
import os
import sys

import cascadekv
import torch
import torch.distributed as dist
from cascadekv.distributed import merge_across

Q_HEADS, KV_HEADS, DIM = 8, 2, 128
NEW_TOKENS = (24, 1, 1)  # In each step.
TOLERANCE = 1e-3


def shard_of(rank: int, tokens: int) -> torch.Tensor:
    """K and V `[2, tokens, kv_heads, dim]`, which a model would have computed."""
    return torch.randn(2, tokens, KV_HEADS, DIM, generator=torch.Generator().manual_seed(1 + rank)).half()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tokens", type=int, default=2048, help="on each rank")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this program with torchrun")
    device = arguments.device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        cascadekv.set_num_threads(max(1, cascadekv.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    is_last = rank == ranks - 1
    kv = shard_of(rank, arguments.tokens).to(device)

    torch.manual_seed(0)  # Every rank has the same queries.
    worst = 0.0
    for count in NEW_TOKENS:
        q, new = torch.randn(count, Q_HEADS, DIM).half(), torch.randn(2, count, KV_HEADS, DIM).half()
        # The last rank holds the end of the context. The other ranks' keys come before every query.
        if is_last:
            kv = torch.cat([kv, new.to(device)], 1)
        own = cascadekv.attention(
            q.to(device), kv[0], kv[1], causal=is_last, return_lse=True, out_dtype="float32"
        )
        out = merge_across(own, out_dtype="float16").out

        if is_last:  # Only this check needs the whole context.
            whole = torch.cat([*(shard_of(other, arguments.tokens) for other in range(rank)), kv.cpu()], 1)
            expected = torch.from_numpy(cascadekv.reference.attention(q, whole[0], whole[1], causal=True))
            error = float(((out.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().nan_to_num(1))
            worst = max(worst, error)
            print(f"{count} new after {whole.shape[1] - count} tokens on {ranks} ranks: error {error:.1e}")
    dist.destroy_process_group()
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
