"""Counts the captures and replays of `hf`, and gives the CPU a stand-in for CUDA graphs."""

import pytest
from cascadekv.hf import _capture
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode


class UndoneWrites(TorchDispatchMode):
    """A capture computes nothing, but a trace does. That would advance a recurrent state twice."""

    def __enter__(self):
        self.before = []
        return super().__enter__()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator._schema.is_mutable and operator.namespace == "aten":
            self.before.append((arguments[0], arguments[0].clone()))
        return operator(*arguments, **(options or {}))

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, values in reversed(self.before):
            if tensor.shape == values.shape:
                tensor.copy_(values)


class Tracer:
    """Like a CUDA graph, a trace runs no Python, keeps its tensors, and cannot read a tensor's value."""

    def record(self, function):
        kinds = []

        def logits():
            output = function()
            kinds.append(type(output))
            return output.logits

        with UndoneWrites():
            traced = make_fx(logits)()
        return lambda: kinds[0](logits=traced())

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
        monkeypatch.setattr(_capture, "free_bytes", lambda _: 1 << 30)
    return counts
