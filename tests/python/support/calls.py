"""A valid call of each public function, for tests to spoil."""

import cascadekv as ck
import torch

TABLE = ck.PageTable([0, 2, 3], [0, 1, 2], [20, 5], 16)
HEADS = {"q_heads": 4, "kv_heads": 2, "head_dim": 64, "dtype": "float16"}


def valid_call(data, name):
    """A function, and arguments that it accepts."""
    q, k, v = data.dense(2, 16, (4, 2), 64)
    (v_a, s_a), (v_b, s_b), out = (data.state(*q.shape) for _ in range(3))
    pages = {"k_pages": data.normal(3, *k.shape), "v_pages": data.normal(3, *k.shape)}
    run = {"q": q, "out": out, "return_lse": True}
    if name == "Plan.run":
        return ck.plan(TABLE, device=data.device, **HEADS).run, run | pages
    arguments = {
        "attention": run | {"k": k, "v": v},
        "paged_attention": run | pages | {"table": TABLE},
        "plan": HEADS | {"table": TABLE, "device": data.device},
        "merge_state": {"v_a": v_a, "s_a": s_a, "v_b": v_b, "s_b": s_b, "out": out},
        "merge_state_in_place": {"v": v_a, "s": s_a, "v_other": v_b, "s_other": s_b},
        "merge_states": {"v": v_a, "s": s_a, "indptr": data.tensor([0, 1, 2]), "out": out},
        "append_kv": pages | {"k": k[:2], "v": v[:2], "slots": data.tensor([0, 1])},
        "empty": {"shape": (2, 3), "dtype": "float16", "device": data.device},
    }
    return getattr(ck, name), arguments[name]


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, ck.State):
            yield from tensors_in(value)
