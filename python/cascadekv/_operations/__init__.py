"""Attention, merges and appends on any DLPack array, and the tables that they take.

The extension's functions take the public arguments by name. Each one borrows the arrays, chooses the stream,
allocates the results and runs.
"""

from .._core import Plan, append_kv, attention, merge_state, merge_state_in_place, merge_states

run_plan = Plan.run

__all__ = ["append_kv", "attention", "merge_state", "merge_state_in_place", "merge_states", "run_plan"]
