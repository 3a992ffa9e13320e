"""The generator of docs/reference.md, on a small package."""

import pytest

from tools import api_reference

PRIVATE = '''
import functools
from dataclasses import dataclass
from typing import Unpack
from .typing import Options

class _Base:
    def inherited(self) -> None:
        """From a private base."""

class Plan(_Base):
    """A plan."""
    def __init__(self, base: _Base) -> None: ...
    @property
    def device(self) -> str:
        """Where it runs."""

@dataclass
class Node:
    """A node."""
    start: int
    """Its first key."""

@functools.cache
def plan(q: int, *, causal: bool = False, **options: Unpack[Options]) -> Plan:
    """Plans.

    Args:
        q, causal: Two at once.
    """

def unlisted(): ...
'''
FILES = {
    "__init__": '"""Top."""\nfrom ._private import Node, Plan, plan, unlisted\n'
    '__all__ = ["Node", "Plan", "plan"]',
    "_private": PRIVATE,
    "typing": '"""Types."""\n__all__ = ["Options", "Scale"]\n#: A factor.\nScale: TypeAlias = float\n'
    'class Options(TypedDict):\n    """Options."""\n    scale: Scale\n    """Multiplies."""',
    **dict.fromkeys(["reference", "hf", "vllm", "flashinfer", "distributed"], '"""Empty."""'),
}


@pytest.fixture
def generate(tmp_path):
    """Writes the package, with `old` replaced by `new`, and returns the generator's exit status."""
    (tmp_path / "cascadekv").mkdir()

    def run(*flags, old="", new=""):
        for name, text in FILES.items():
            (tmp_path / "cascadekv" / f"{name}.py").write_text(text.replace(old, new))
        return api_reference.main(["--source", str(tmp_path), "--page", str(tmp_path / "page.md"), *flags])

    return run


def test_the_page_has_every_kind_of_name(generate, tmp_path):
    assert generate() == 0
    page = (tmp_path / "page.md").read_text()
    for text in (
        "plan(q: int, *, causal: bool = False, **options: Unpack[Options]) -> Plan",
        "- `q`, `causal`: Two at once.",
        "`**options` takes the fields of [`Options`](#cascadekv-typing-type-options): `scale`.",
        '<a name="cascadekv-typing-type-options">',
        "class Plan\n",
        "`cascadekv.Plan.inherited`",
        "- `device: str`: Where it runs.",
        "class Node(start: int)",
        "- `start: int`: Its first key.",
        "- `scale: Scale`: Multiplies.",
        "Scale = float\n```\n\nA factor.",
    ):
        assert text in page
    assert "unlisted" not in page


def test_a_stale_page_fails_the_check(generate, capsys):
    assert generate("--check") == 1
    assert (generate(), generate("--check")) == (0, 0)
    assert generate("--check", old="bool = False", new="bool = True") == 1
    assert "out of date" in capsys.readouterr().err
    assert generate("--check") == 0


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ('"""A plan."""', "", "Plan"),
        ('"""Where it runs."""', "...", "Plan.device"),
        ('"""From a private base."""', "...", "Plan.inherited"),
        ("#: A factor.", "", "typing.Scale"),
        ('"plan"]', '"plan", "unlisted"]', "unlisted"),
        ('"plan"]', '"plan", "absent"]', "absent"),
    ],
)
def test_a_public_name_needs_a_docstring(generate, capsys, old, new, name):
    assert generate(old=old, new=new) == 1
    assert capsys.readouterr().err == f"cascadekv.{name} is public but has no docstring\n"
