"""Trees of tokens, in which sequences that begin alike have that beginning once."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._frameworks.tracing import never_traced
from ..typing import Integers
from .tables import host_int32

#: The planned trees that are in use, by their nodes.
_PLANNED: weakref.WeakValueDictionary[bytes, _core.Tree] = weakref.WeakValueDictionary()


def planned_tree(nodes: NDArray[np.int32]) -> _core.Tree:
    """From the lengths and parents `[2, nodes]`. A traced graph holds those, and may outlive its `Tree`."""
    key = nodes.tobytes()
    return _PLANNED.get(key) or _PLANNED.setdefault(key, _core.Tree(*np.ascontiguousarray(nodes)))


class Tree:
    """Node `i` is `lengths[i]` tokens that follow node `parents[i]`. Tokens lie node after node.

    A token sees its node up to itself, and all the node's ancestors. A tree keeps the plans that its calls
    make, so it is planned once for all layers.

    Args:
        parents: For each node an earlier node, or -1 for a root.
    """

    @never_traced
    def __init__(self, lengths: Integers, parents: Integers) -> None:
        columns = host_int32("Tree: ", "lengths", lengths), host_int32("Tree: ", "parents", parents)
        core = _core.Tree(*columns)
        self._nodes = np.stack(columns)
        self._core = _PLANNED.setdefault(self._nodes.tobytes(), core)

    @staticmethod
    @never_traced
    def from_sequences(
        sequences: Iterable[Integers],
    ) -> tuple[Tree, NDArray[np.int64], list[NDArray[np.int64]]]:
        """The tree in which every common prefix of some sequences of token ids is stored once.

        Returns:
            `tree, tokens, index`, where `tokens[index[s]]` is sequence `s` again.
        """
        prefix = "Tree.from_sequences: "
        if not isinstance(sequences, Iterable):
            raise TypeError(f"{prefix}sequences is a {type(sequences).__name__}, expected a list")
        rows = [host_int32(prefix, f"sequences[{number}]", row) for number, row in enumerate(sequences)]
        tokens, previous, index = _merge_prefixes(rows)
        # A node begins at a root, wherever a token does not follow the one before it, and after each fork.
        jumps = np.flatnonzero((previous != np.arange(len(tokens)) - 1) | (previous < 0))
        firsts = np.union1d(jumps, previous[jumps] + 1)
        parents = np.searchsorted(firsts, previous[firsts], side="right") - 1
        return Tree(np.diff(firsts, append=len(tokens)), parents), tokens, index

    @property
    def lengths(self) -> NDArray[np.int32]:
        """The tokens of each node."""
        return np.array(self._nodes[0])

    @property
    def parents(self) -> NDArray[np.int32]:
        """The parent of each node, or -1."""
        return np.array(self._nodes[1])

    @property
    def positions(self) -> NDArray[np.int64]:
        """`[tokens]`: each token's position in its sequences."""
        return np.asarray(self._core.positions(), np.int64)

    def __reduce__(self) -> tuple[type[Tree], tuple[Integers, Integers]]:
        """A data loader's worker can send a tree, without its plans."""
        return Tree, (self.lengths, self.parents)


def _merge_prefixes(
    rows: list[NDArray[np.int32]],
) -> tuple[NDArray[np.int64], NDArray[np.int64], list[NDArray[np.int64]]]:
    """The distinct tokens depth first, the index of the one before each, and the indices of each row's."""
    total = sum(map(len, rows))
    tokens, previous = np.empty(total, np.int64), np.empty(total, np.int64)
    index = [np.empty(0, np.int64)] * len(rows)
    count, last = 0, np.empty(0, np.int64)
    # In sorted order, a row has no longer prefix in common with any earlier row than with the last.
    for number in sorted(range(len(rows)), key=lambda number: rows[number].tobytes()):
        row = rows[number]
        differs = tokens[last[: len(row)]] != row[: len(last)]
        common = int(differs.argmax()) if differs.any() else len(differs)
        new = np.arange(count, count + len(row) - common)
        index[number] = last = np.concatenate([last[:common], new])
        tokens[new], previous[new] = row[common:], np.append(-1, last)[common:-1]
        count += len(new)
    return tokens[:count].copy(), previous[:count], index
