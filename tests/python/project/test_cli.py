"""`python -m cascadekv`."""

import re
import subprocess
import sys

import cascadekv
import pytest
from cascadekv.__main__ import main


def test_info_accounts_for_every_back_end():
    result = subprocess.run(
        [sys.executable, "-m", "cascadekv", "info"], capture_output=True, text=True, check=True
    )
    lines = result.stdout.splitlines()
    assert lines[0] == f"cascadekv {cascadekv.__version__}"
    for found in cascadekv.devices():
        assert any(line.startswith(f"{found.name}: {found.description}") for line in lines)
    assert any(re.match(r"cuda:0: .+|cuda is missing: .+", line) for line in lines)
    assert any(re.match(r"vulkan:0: .+|vulkan is missing: .+", line) for line in lines)


@pytest.mark.default_kernels
def test_demo_needs_only_numpy(device):
    script = (
        "import runpy, sys;"
        "sys.modules.update(dict.fromkeys(['torch', 'cupy', 'jax', 'ml_dtypes', 'typing_extensions']));"
        "runpy.run_module('cascadekv', run_name='__main__')"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "demo", "--device", device], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"tokens on {device}" in result.stdout
    assert re.search(r"depth 0: 1 node .* shared by .*\n.*depth 1: 4 nodes .* shared by", result.stdout)
    assert 0 < float(re.search(r"against float64.*: (\S+)", result.stdout)[1]) <= 1e-3
    times = re.findall(r"With(?:out)? sharing: +(\S+) ms", result.stdout)
    assert [float(time) > 0 for time in times] == [True, True]


def test_demo_fails_on_a_wrong_answer(monkeypatch):
    exact = cascadekv.reference.paged_attention
    monkeypatch.setattr(cascadekv.reference, "paged_attention", lambda *arguments: exact(*arguments) * 1.01)
    monkeypatch.setattr("cascadekv._demo._ROUNDS", 1)
    assert main(["demo", "--device", "cpu"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required"), (["demo", "--device", "abacus"], "abacus"), (["demo", "--device", "cuda:99"], "cuda")],
)
def test_bad_arguments_give_a_message(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(arguments)
    assert exit_.value.code == 2
    assert message in capsys.readouterr().err
