"""The wheel that `make wheel` left in dist/, as a user gets it."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel():
    (found,) = (ROOT / "dist").glob("*.whl")
    return found


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """Runs the interpreter of a new environment that holds the wheel, outside the checkout."""
    home = tmp_path_factory.mktemp("clean")
    subprocess.run([sys.executable, "-m", "venv", home], check=True)

    def run(*arguments):
        command = [home / "bin/python", "-I", *arguments]
        return subprocess.run(command, cwd=home, check=True, stdout=subprocess.PIPE, text=True).stdout

    run("-m", "pip", "install", "--quiet", wheel)
    return run


def test_it_is_small_and_needs_no_library_but_the_systems(wheel):
    assert wheel.stat().st_size < 25e6
    assert "manylinux" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert len([name for name in names if ".so" in name]) == 1
    assert {"cascadekv/py.typed", "cascadekv/_core.pyi"} <= set(names)
    assert all(name.startswith(("cascadekv/", "cascadekv-")) for name in names)


def test_numpy_is_its_only_dependency(python):
    installed = {line.partition("==")[0] for line in python("-m", "pip", "list", "--format=freeze").split()}
    assert installed - {"pip", "setuptools"} == {"cascadekv", "numpy"}


def test_it_holds_the_back_ends_that_were_asked_for(python):
    absent = [
        line.split()[0] for line in python("-m", "cascadekv", "info").splitlines() if "this build" in line
    ]
    assert not [name for name in absent if os.environ.get(f"CASCADEKV_{name.upper()}") == "ON"]


def test_the_demo_runs(python):
    assert "against float64" in python("-m", "cascadekv", "demo")
