"""Argument checks that the cache makes itself, in the wording of the core's."""

import operator
from typing import Any

INT32_MAX = 2**31 - 1


def integer(call: str, name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{call}: {name} is {value!r}, expected an integer")
    if not least <= number <= most:
        raise ValueError(f"{call}: {name} is {number}, expected {least} to {most}")
    return number
