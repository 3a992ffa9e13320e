"""Reads tests/cases.ini."""

import configparser
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest

TABLE = configparser.ConfigParser()
TABLE.read_string((Path(__file__).parents[2] / "cases.ini").read_text())


def _value(word):
    if "/" in word:
        return tuple(map(int, word.split("/")))
    return int(word) if word.lstrip("-").isdigit() else word


def axis(section, key):
    return [_value(word) for word in TABLE[section][key].split()]


def numbers(text):
    """A list of floats, in which `n*x` stands for n of x."""
    words = (word.rpartition("*") for word in text.split())
    return [float(value) for count, _, value in words for _ in range(int(count or 1))]


def matrix(section, is_large=lambda cell: False):
    """A pytest parameter for each cell of a section. A cell has the axes as attributes."""
    axes = {key: words.split() for key, words in TABLE[section].items()}
    cells = []
    for words in itertools.product(*axes.values()):
        chosen = dict(zip(axes, words, strict=True))
        cell = SimpleNamespace(**{key: _value(word) for key, word in chosen.items()})
        name = ",".join(f"{key}={word}" for key, word in chosen.items() if len(axes[key]) > 1)
        cells.append(pytest.param(cell, id=name, marks=[pytest.mark.large] if is_large(cell) else []))
    return cells
