"""Two gloo ranks on loopback get the mean of stock's gradients, through `hf.logprobs` and `hf.enable`."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
from cascadekv import hf
from cascadekv.hf import _logprobs
from support import models, training
from support.training import check_gradients, gradients, weighted_loss


def samples_of(rank):
    return [column[3 * rank : 3 * rank + 4] for column in training.samples()]


def batch_of(rank):
    return {name: rows[rank : rank + 5] for name, rows in training.padded_batch("cpu").items()}


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    _logprobs._CHUNK_LOGITS = 8 * models.VOCABULARY
    results = []
    for finds_unused in (False, True):
        model = hf.enable(models.build("llama").train())
        model.gradient_checkpointing_enable()
        wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds_unused)
        results.append(gradients(model, weighted_loss(hf.logprobs(wrapped, *samples_of(rank)))))
        results.append(gradients(model, wrapped(**batch_of(rank)).loss))
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_every_rank_gets_the_mean_gradient(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-W", "error::RuntimeWarning", __file__, tmp_path]
    subprocess.run(command, env=os.environ | variables, timeout=200, check=True)
    model = models.build("llama")
    scored = sum(weighted_loss(training.stock_logprobs(model, *samples_of(rank))) for rank in range(2))
    labelled = sum(model(**batch_of(rank)).loss for rank in range(2))
    expected = [gradients(model, loss / 2) for loss in (scored, labelled)]
    for rank in range(2):
        for actual, right in zip(torch.load(tmp_path / f"{rank}.pt"), expected * 2, strict=True):
            check_gradients(actual, right)


if __name__ == "__main__":  # Forking from a fresh process imports torch once for both ranks.
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), 2, start_method="fork")
