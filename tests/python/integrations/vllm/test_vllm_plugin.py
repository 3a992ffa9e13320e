"""What the plug-in does before it imports anything of vLLM's. `make test-vllm` runs the rest."""

import importlib.metadata
import re
import sys
from pathlib import Path

import cascadekv.vllm
import pytest


@pytest.mark.parametrize("version", ["0.25.1", "0.30.0", "0.37.0rc1", "0.360.0", "1.36.0", "dev"])
def test_another_release_is_refused_once_the_back_end_is_selected(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=rf"supports vLLM 0\.26 and 0\.36, but {version} is installed"):
        _ = cascadekv.vllm.Backend


def test_a_release_without_a_registry_still_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert cascadekv.vllm.register() is None


def test_the_extra_installs_the_newest_supported_release():
    project = (Path(__file__).parents[4] / "pyproject.toml").read_text()
    assert re.findall(r'^vllm = \["vllm>=([\d.]+),', project, re.MULTILINE) == [cascadekv.vllm._RELEASES[-1]]
