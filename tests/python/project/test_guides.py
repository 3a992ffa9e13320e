"""The Python snippets of the README and the docs, each page run as one program."""

import re
from pathlib import Path
from types import SimpleNamespace

import cascadekv as ck
import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.accuracy import expect_attention
from support.machine import needs_model

DOCS = Path(__file__).parents[3] / "docs"


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_page(name, folder, part=slice(None), **given):
    """Returns the program's variables. It goes through a file, where `torch.compile` looks for source."""
    program = folder / "page.py"
    program.write_text("\n".join(snippets_of(DOCS / name)[part]))
    names = {"__name__": "page", **given}
    exec(compile(program.read_text(), program, "exec"), names)
    return SimpleNamespace(**names)


def check_numpy(out, expected):
    np.testing.assert_allclose(out, expected, atol=1e-5)


def test_every_page_with_snippets_is_run():
    pages = [page.name for page in DOCS.glob("*.md") if snippets_of(page)]
    assert all(f'run_page("{page}"' in Path(__file__).read_text() for page in pages)


@needs_model
def test_the_readmes_model(tmp_path):
    page = run_page("../README.md", tmp_path, slice(1))
    assert (page.samples[:, : page.input_ids.shape[1]] == page.input_ids).all()
    assert 1 < len(page.samples.unique(dim=0)) <= len(page.samples) == 16


def test_the_readmes_page_table(tmp_path, capsys):
    page = run_page("../README.md", tmp_path, slice(1, None))
    check_numpy(page.out, ck.reference.paged_attention(page.q, page.k_pages, page.v_pages, page.table))
    assert "shared by 16 requests" in capsys.readouterr().out


def test_the_api_page(tmp_path):
    page = run_page("api.md", tmp_path)
    check_numpy(page.out, ck.reference.paged_attention(page.q, *page.pool, page.table))
    assert (page.pool[:, [2, 3], [8, 3]] == 1).all()


def test_the_training_guide(tmp_path):
    models = pytest.importorskip("support.models")
    model, group = models.build("llama"), {"completions": [[1, 2], [3]], "advantages": [1, -1]}
    page = run_page("training.md", tmp_path, model=model, prompt_ids=models.tokens(20, 0), **group)
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert page.tokens[page.v.grad.flatten(1).any(1)].tolist() == [5, 6, 1]


def test_the_generation_guide(tmp_path):
    models = pytest.importorskip("support.models")
    prompts = {"input_ids": models.tokens(20, 0)[None], "document_ids": models.tokens(40, 1)}
    questions = {"question_ids": [1, 2, 3], "other_question_ids": [4]}
    page = run_page("generation.md", tmp_path, model=models.shared("llama"), **prompts, **questions)
    assert page.samples.shape == (16, 20 + 64)
    assert [len(answer) for answer in page.answers] == [64, 64]


def test_the_sampling_guide(tmp_path):
    models = pytest.importorskip("support.models")
    prompts = {"prompt_ids": models.tokens(20, 0), "other_prompt_ids": [4]}
    page = run_page("sampling.md", tmp_path, model=models.shared("llama"), **prompts)
    assert [len(group) for group in page.groups] == [16, 16]
    assert (len(page.tokens), len(page.logprobs), page.finish_reason) == (256, 256, "length")


def test_the_cache_guide(tmp_path):
    whole = run_page("cache.md", tmp_path)
    seen = [*range(288), *range(15)]
    check_numpy(whole.out, ck.reference.attention(whole.q[:15], whole.k[seen], whole.v[seen], causal=True))
    page = run_page("cache.md", tmp_path, slice(2))
    assert (page.found, page.cache.pages_used, page.cache.pages_cached) == (288, 18, 13)
    seen = [*range(500), 515]
    check_numpy(page.out[-1:], ck.reference.attention(page.q[-1:], page.k[seen], page.v[seen]))


@pytest.mark.default_kernels
@pytest.mark.only_on("vulkan")
def test_the_vulkan_guide(device, tmp_path):
    out = run_page("vulkan.md", tmp_path).out
    assert out.device.startswith(device)
    check_numpy(out.numpy(), np.ones((3, 8, 64)))


def test_the_engine_guide(tmp_path, monkeypatch):
    page = run_page("engines.md", tmp_path)
    pages = page.k_pages, page.v_pages
    expect_attention(page.q[:11], *pages, page.later, q_lens=[1, 1, 9], causal=True).check(page.out[:11])
    queued = ck.PageTable.from_block_table(page.blocks, [21, 32, 10], 16)
    expect_attention(page.q[:3], *pages, queued).check(page.next_out)
    expect_attention(page.q[:2], page.k8, page.v8, page.table, **page.scales).check(page.out8)
    table = ck.PageTable(page.table.indptr, page.table.indices, page.lengths, 16)
    expect_attention(page.q[:2], *pages, table).check(page.decoded)
    assert torch.equal(page.k_pages[[2, 3], [9, 4]], page.k)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        arrays = page.q.cpu(), page.k_pages[0].cpu(), page.v_pages[0].cpu()
        expect_attention(*arrays, causal=True).check(page.attend_across(*arrays, True))
    finally:
        dist.destroy_process_group()


def test_the_flashinfer_guide(tmp_path, capsys):
    page = run_page("flashinfer.md", tmp_path)
    expect_attention(page.q, *page.cache.unbind(1), page.table, lse_base="2").check((page.out, page.lse))
    assert "shared by 2 requests" in capsys.readouterr().out
