"""Counts the captures and replays of `hf`, and gives the CPU a stand-in for CUDA graphs."""

import pytest
from cascadekv.hf import _capture
from torch.fx.experimental.proxy_tensor import make_fx


class Tracer:
    """Like a CUDA graph, a trace runs no Python, keeps its tensors, and cannot read a tensor's value."""

    def record(self, function):
        kinds = []

        def logits():
            output = function()
            kinds.append(type(output))
            return output.logits

        traced = make_fx(logits)()
        return lambda: kinds[0](logits=traced())

    def free_bytes(self):
        return 1 << 30

    def start_over(self):
        pass


class Counts:
    captures = replays = 0


@pytest.fixture
def graphs(device, monkeypatch):
    counts, kind = Counts(), Tracer if device == "cpu" else _capture.Recorder

    def record(self, function, record=kind.record):
        replay = record(self, function)
        counts.captures += 1

        def counted():
            counts.replays += 1
            return replay()

        return counted

    monkeypatch.setattr(kind, "record", record)
    if device == "cpu":
        monkeypatch.setattr(_capture, "recorder_for", lambda _: Tracer())
    return counts
