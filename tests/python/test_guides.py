"""The snippets of the guides, each page run as one program."""

import re
from pathlib import Path
from types import SimpleNamespace

import cascadekv as ck
import torch
import torch.distributed as dist
from support.accuracy import expect_attention

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name, folder):
    """Returns the program's variables. It goes through a file, where `torch.compile` looks for source."""
    program = folder / "page.py"
    program.write_text("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)))
    names = {"__name__": "page"}
    exec(compile(program.read_text(), program, "exec"), names)
    return SimpleNamespace(**names)


def test_the_engine_guide(tmp_path, monkeypatch):
    page = run_page("engines.md", tmp_path)
    pages = page.k_pages, page.v_pages
    expect_attention(page.q[:11], *pages, page.later, q_lens=[1, 1, 9], causal=True).check(page.out[:11])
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
