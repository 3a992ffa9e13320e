"""The benchmark's workloads, checks and reports, on the CPU."""

import itertools
import json
import sys
import types
from xml.etree import ElementTree

import cascadekv
import cascadekv.flashinfer
import numpy as np
import pytest
import torch

from benchmarks import modes
from benchmarks.__main__ import main
from benchmarks.ceilings import _matrix_rate, measure_ceilings
from benchmarks.cell import Cell
from benchmarks.contest import Contest, Entry, fastest
from benchmarks.forests import random_forests
from benchmarks.parts import attention, forms, ragged
from benchmarks.peers import flash_attention, flashinfer
from benchmarks.report import markdown
from benchmarks.results import ASSEMBLED, FLASH_FLAT, FLAT, OURS, TORCH, WRAPPER, Ceilings, Results, Row
from benchmarks.settings import Settings
from benchmarks.tables import build_tables
from benchmarks.timing import wall_medians
from benchmarks.workloads import Tier, Workload, load_workloads

UNEVEN = Workload(
    10,
    2,
    32,
    (Tier((16,), (5,)), Tier((8, 24), (2, 3)), Tier((3, 9, 16, 4, 11), (1,) * 5)),
    q_len=3,
    page_size=8,
)
TREE = {"heads": [4, 2, 32], "levels": [[1, 64], [2, 32], [4, 5]]}
SMALL_WORKLOADS = {
    "cpu": {
        "tree": TREE,
        "decode": {"heads": [4, 2, 32], "levels": [[3, 40]]},
        "prefill": {"heads": [4, 2, 32], "q_len": 40, "levels": [[2, 40]]},
    },
    "merge": {"merge": {"rows": 3, "sets": 5, "heads": 2, "dim": 32}},
    "host": {"host": TREE},
    "policy": {"policy": TREE},
}


@pytest.fixture
def small_run(tmp_path, monkeypatch):
    """Runs the command on small workloads, and returns its status and results."""
    file = tmp_path / "workloads.json"
    file.write_text(json.dumps(SMALL_WORKLOADS))
    monkeypatch.setattr("benchmarks.cell.layer_count", lambda *_: 2)
    monkeypatch.setattr("benchmarks.__main__.measure_ceilings", lambda *_: Ceilings(1e10, 1e11))

    def run(*arguments):
        status = main(["--device", "cpu", "--workloads", str(file), "--output", str(tmp_path), *arguments])
        return status, Results.load(tmp_path / "cpu.json")

    return run


def test_a_dtype_with_a_faster_matrix_rate_is_held_to_it(small_run, monkeypatch):
    ceilings = Ceilings(1e20, 1e9, {"float16": 4e9})
    monkeypatch.setattr("benchmarks.__main__.measure_ceilings", lambda *_: ceilings)
    _, results = small_run("--no-peers", "--dtypes", "float32", "float16")
    wide, narrow = results.parts["cells"][:2]
    assert wide.floor_us == pytest.approx(4 * narrow.floor_us)
    assert "1 GFLOP/s, 4 in float16" in markdown(results)


@pytest.mark.parametrize("family", cascadekv.devices()[0].capabilities)
def test_the_matrix_rates_are_those_of_the_kernels_in_use(family, monkeypatch):
    monkeypatch.setenv("CASCADEKV_CPU_KERNELS", family)
    monkeypatch.setattr("benchmarks.ceilings._read_rate", lambda *_: 1.0)
    monkeypatch.setattr("benchmarks.ceilings._matrix_rate", lambda _device, dtype, _size: 4 / dtype.itemsize)
    paired = {"avx512bf16": {"bfloat16": 2.0}, "amx": {"bfloat16": 2.0, "float16": 2.0}}.get(family, {})
    assert measure_ceilings("cpu", "float32") == Ceilings(1.0, 1.0, paired)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fastest_library_sets_the_matrix_rate(dtype, monkeypatch):
    def last_is_fastest(products, *_):
        assert len(products) > 1
        assert all(product(0).shape == (8, 8) for product in products.values())
        return dict(zip(reversed(products), itertools.count(1)))

    monkeypatch.setattr("benchmarks.ceilings.medians", last_is_fastest)
    assert _matrix_rate("cpu", dtype, 8) == 2 * 8**3 * 1e6


def test_modes_are_checked_and_timed(tmp_path, capsys):
    file = tmp_path / "workloads.json"
    file.write_text(json.dumps(SMALL_WORKLOADS))
    assert modes.main(["--device", "cpu", "--workloads", str(file), "--cells", "tree"]) == 0
    name, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert name == "tree"
    assert [float(figure) > 0 for figure in figures] == [True] * 5


def test_listed_cells():
    kinds = [workload.kind for workload in load_workloads("cuda").values()]
    assert [kinds.count(kind) for kind in ("shared", "unshared decode", "prefill")] == [12, 4, 1]


def test_least_work():
    workload = Workload.regular([4, 2, 8], [(1, 32), (2, [3, 5])], q_len=2)
    assert workload.unique_bytes(2) == (32 + 3 + 5) * 2 * 2 * 8 * 2 + 2 * 4 * 4 * 8 * 2
    assert workload.flops == (34 + 35 + 36 + 37) * 4 * 4 * 8


@pytest.mark.parametrize(
    ("levels", "message"),
    [([(1, 20), (2, 4)], "whole pages"), ([(2, 16), (3, 4)], "all 3 requests"), ([(2, 0)], "queries")],
)
def test_impossible_workloads_are_refused(levels, message):
    with pytest.raises(ValueError, match=message):
        Workload.regular([4, 2, 8], levels)


def test_flat_table_joins_the_levels():
    levels, flat, pool_pages = build_tables(UNEVEN)
    assert sorted(np.concatenate([level.indices for level in levels])) == list(range(pool_pages))
    assert flat.lengths.tolist() == [27, 33, 56, 44, 51]
    assert flat.pages(3).tolist() == [*levels[0].pages(0), *levels[1].pages(1), *levels[2].pages(3)]
    assert levels[1].row_indptr.tolist() == [0, 6, 15]


def test_random_forests_are_seeded_and_varied():
    forests = list(random_forests(12).values())
    assert forests == list(random_forests(12).values())
    assert forests != list(random_forests(12, seed=1).values())
    assert {forest.q_heads // forest.kv_heads for forest in forests} >= {1, 5, 7}
    assert {forest.dim for forest in forests} == {64, 128, 256}
    assert {forest.page_size for forest in forests} >= {1, 256}
    assert max(len(forest.tiers) for forest in forests) == 7
    assert any(forest.tiers[-1].tokens == (32,) * 1000 for forest in forests)


def test_cell_agrees_with_the_reference():
    cell = Cell(UNEVEN, "float32", "cpu", layers=1)
    expected = cascadekv.reference.paged_attention(
        cell.q, *cell.kv[0].unbind(1), cell.tables.flat.page_table(), q_lens=[3] * 5, causal=True
    )
    assert cell.error(torch.from_numpy(expected)) < 1e-12
    assert cell.error(torch.from_numpy(expected * 1.01)) == pytest.approx(0.01)


def test_wrong_and_failing_contenders_are_reported_and_not_timed():
    cell = Cell(UNEVEN, "float32", "cpu", layers=2)
    run = cell.runner(cell.plan())

    def missing():
        raise ImportError("no such peer")

    contest = Contest(Row("cell", "float32", ""), "cpu", cell.layers)
    contest.enter("right", lambda: Entry(run), cell.error)
    contest.enter("wrong", lambda: Entry(lambda layer: run(layer) * 1.001), cell.error)
    contest.enter("nan", lambda: Entry(lambda layer: run(layer) * torch.nan), cell.error)
    contest.enter("missing", missing, cell.error)
    row = contest.finish()
    assert list(row.times_us) == ["right"]
    assert list(row.failures) == ["wrong", "nan", "missing"]
    assert row.failures["missing"] == "ImportError: no such peer"
    with pytest.raises(RuntimeError, match="only: ImportError"):
        fastest({"only": missing}, "cpu", 1)


def test_samples_are_interleaved():
    calls = []
    wall_medians({name: lambda _, name=name: calls.append(name) for name in "ab"}, layers=1, rounds=3)
    assert "".join(calls) == "ab" + "ab" + "ba" + "ab"


class _Prefill:
    """FlashInfer's calling convention, answered by the float64 reference."""

    def __init__(self, workspace, layout, **_):
        assert layout == "NHD"

    def plan(
        self, rows, indptr, indices, last, q_heads, kv_heads, dim, page_size, *, causal=False, q_data_type
    ):
        self._table = cascadekv.PageTable.from_last_page_len(indptr, indices, last, page_size)
        self._options = {"q_lens": rows.diff(), "causal": causal, "return_lse": True}

    def run(self, q, kv, return_lse=False):
        state = cascadekv.reference.paged_attention(q, *kv.unbind(1), self._table, **self._options)
        out, lse = (torch.from_numpy(part).float() for part in state)
        return (out, lse) if return_lse else out


class _Decode(_Prefill):
    def plan(self, indptr, *rest, q_data_type):
        super().plan(torch.arange(len(indptr)), indptr, *rest, q_data_type=q_data_type)


class _Cascade:
    def __init__(self, levels, workspace, layout):
        self._levels = [_Prefill(workspace, layout) for _ in range(levels)]

    def plan(self, *arguments, causal, q_data_type):
        for level, *table in zip(self._levels, *arguments[:4], strict=True):
            is_causal = causal and level is self._levels[-1]
            level.plan(*table, *arguments[4:], causal=is_causal, q_data_type=q_data_type)

    def run(self, q, kv):
        parts = zip(*(level.run(q, kv, return_lse=True) for level in self._levels), strict=True)
        return cascadekv.merge_states(*(torch.stack(part, 1) for part in parts)).out


@pytest.mark.parametrize("workload", [UNEVEN, Workload.regular(**TREE)], ids=["append", "decode"])
def test_flashinfer_is_given_the_same_problem(workload, monkeypatch):
    stand_in = types.SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=_Prefill,
        BatchDecodeWithPagedKVCacheWrapper=_Decode,
        MultiLevelCascadeAttentionWrapper=_Cascade,
        merge_state_in_place=cascadekv.merge_state_in_place,
    )
    monkeypatch.setattr(flashinfer, "_library", lambda: stand_in)
    monkeypatch.setattr(flashinfer, "_workspace", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    cell = Cell(workload, "float32", "cpu", layers=1)
    for prepare in (flashinfer.flat, flashinfer.cascade_wrapper, flashinfer.assembled_cascade):
        assert cell.error(prepare(cell).run(0)) < 1e-5


def _block_attention(q, k, v, blocks, lengths, **options):
    table = cascadekv.PageTable.from_block_table(blocks, lengths, k.shape[1])
    state = cascadekv.reference.paged_attention(q, k, v, table, return_lse=True, **options)
    return [torch.from_numpy(part).float() for part in state]


def _flash_attention(q, k, v, most_rows, starts, longest, *, seqused_k, block_table, causal, **_):
    """FlashAttention's calling convention, with its LSE by head."""
    assert (most_rows, longest) == (starts.diff().max(), seqused_k.max())
    out, lse = _block_attention(q, k, v, block_table, seqused_k, q_lens=starts.diff(), causal=causal)
    return out, lse.T.contiguous()


def _flash_mla(q, keys, blocks, lengths, v_dim, schedule):
    out, lse = _block_attention(q[:, 0], keys, keys[..., :v_dim], blocks, lengths)
    return out[:, None], lse[..., None]


LATENT = Workload.regular([4, 1, 576, 512], TREE["levels"], latent=True)
UNEQUAL = Workload.regular([4, 2, 48, 32], TREE["levels"])


@pytest.mark.parametrize("workload", [UNEVEN, UNEQUAL, LATENT], ids=["append", "unequal", "latent"])
def test_flash_attention_is_given_the_same_problem(workload, monkeypatch):
    stand_in = types.SimpleNamespace(
        get_scheduler_metadata=lambda *_, **__: None,
        flash_attn_varlen_func=_flash_attention,
        FlashMLASchedMeta=object,
        flash_mla_with_kvcache=_flash_mla,
    )
    monkeypatch.setattr(flash_attention, "_library", lambda _: stand_in)
    cell = Cell(workload, "float32", "cpu", layers=1)
    assert cell.error(cell.runner(cell.plan())(0)) < 1e-5
    for prepare in (flash_attention.flat, flash_attention.assembled_cascade):
        assert cell.error(prepare(cell).run(0)) < 1e-5


def test_flashinfer_is_given_the_same_latent_problem(monkeypatch):
    monkeypatch.setattr(flashinfer, "_library", lambda: cascadekv.flashinfer)
    monkeypatch.setattr(flashinfer, "_workspace", lambda _: torch.empty(0, dtype=torch.uint8))
    cell = Cell(LATENT, "float16", "cpu", layers=1)
    for prepare in (flashinfer.flat, flashinfer.assembled_cascade):
        assert cell.error(prepare(cell).run(0)) < 2e-3


@pytest.mark.parametrize("name", forms.FORMS)
def test_each_form_is_checked_and_timed(name):
    small = Workload.regular([4, 2, 32], [[1, 160], [4, 1000]])
    row = forms.measure(
        name, forms.FORMS[name]._replace(workload=small), Settings("cpu", ("float32",), Ceilings(1e10, 1e11))
    )
    assert (row.failures, list(row.times_us), list(row.errors)) == ({}, [OURS], [OURS])


def test_ragged_prompts_are_checked_and_timed_beside_flash_attention(monkeypatch):
    def attend(q, k, v, most_rows, starts, longest, key_starts, *, causal, **_):
        assert most_rows == longest == 40
        table = cascadekv.Ragged(key_starts.diff())
        return cascadekv.paged_attention(q, k, v, table, q_lens=starts.diff(), causal=causal)

    monkeypatch.setattr(
        flash_attention, "_library", lambda _: types.SimpleNamespace(flash_attn_varlen_func=attend)
    )
    monkeypatch.setattr(Settings, "uses_flash_attention", lambda _: True)
    settings = Settings("cpu", ("float32",), Ceilings(1e10, 1e11))
    row = ragged.measure("tiny", ragged.Prompts((40, 3, 17), 4, 2, 48, 32), settings)
    assert (row.failures, len(row.times_us), len(row.errors)) == ({}, 2, 2)


def test_the_best_peer_is_the_faster_of_both_libraries():
    rows = [Row("a", "float16", "", "shared", 5.0, {OURS: 10, FLAT: 30, FLASH_FLAT: 20})]
    text = markdown(Results("command", "cuda", "card", {}, Ceilings(1e12, 1e14), {"cells": rows}))
    assert "vs best FI **3.00**; vs best peer **2.00**" in text


def test_a_missing_peer_does_not_stop_a_cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.setattr(Settings, "uses_flashinfer", lambda *_: True)
    row = attention.measure("cell", UNEVEN, Settings("cpu", ("float32", "bfloat16"), Ceilings(1e10, 1e11)))
    assert list(row.times_us) == [OURS, "bfloat16", "off", "always"]
    assert list(row.failures) == [FLAT, WRAPPER, ASSEMBLED]


def test_report_ratios():
    def row(name, ours, flat, wrapper):
        return Row(name, "float16", "", "shared", 5.0, {OURS: ours, FLAT: flat, WRAPPER: wrapper})

    rows = [row("a", 10, 80, 90), row("b", 20, 50, 10)]
    text = markdown(Results("command", "cuda", "card", {}, Ceilings(1e12, 1e14), {"cells": rows}))
    assert "| a | 5.0 | 10.0 | 80.0 | 90.0 | 8.00 | 9.00 | 0.50 |" in text
    assert "vs best FI **2.00** (worst 0.50, b)" in text


def test_command_times_every_part(small_run, tmp_path, capsys):
    status, results = small_run("--parts", "cells", "merge", "host", "policy")
    assert status == 0
    assert {part: len(rows) for part, rows in results.parts.items()} == {
        "cells": 9,
        "merge": 1,
        "host": 1,
        "policy": 1,
    }
    assert all(row.speedup(TORCH) > 0 and not row.failures for row in results.parts["cells"])
    assert capsys.readouterr().out == (tmp_path / "cpu.md").read_text() == markdown(results)


def test_chart_names_cells_and_contenders(small_run, tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import chart

    small_run("--cells", "tree")
    chart.main([str(tmp_path / "cpu.json"), str(tmp_path / "chart.svg")])
    labels = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"cascadekv", "torch, unpaged", "tree, bfloat16"} <= labels


def test_command_fails_when_ours_is_wrong(small_run, monkeypatch):
    monkeypatch.setattr(Cell, "runner", lambda cell, _: lambda _: cell.q)
    status, results = small_run("--cells", "dec*", "--dtypes", "float32", "--no-peers")
    (row,) = results.parts["cells"]
    assert status == 1
    assert "against float64" in row.failures[OURS]
    assert not row.times_us


def test_command_refuses_an_unknown_cell(small_run, capsys):
    with pytest.raises(SystemExit):
        small_run("--cells", "nonesuch")
    assert "no workload matches 'nonesuch'" in capsys.readouterr().err
