"""What the tests of ``compile=True`` share. Without ``--slow``, the traced graphs run in eager mode, to save time."""

from functools import partial

import pytest
import torch

from flatparam._unroll.graphed import inductor as compiled_graph


def run_sharing_outputs(module, *tensors):
    """Like inductor, return one tensor for equal scalars."""
    by_value = {}
    return [y if y is None or y.dim() else by_value.setdefault((y.item(), y.dtype), y) for y in module(*tensors)]


@pytest.fixture(autouse=True)
def graphs(slow, monkeypatch):
    """The graphs that the test has compiled."""
    torch.compiler.reset()
    if not slow:
        monkeypatch.setattr(
            compiled_graph, "compile_with_inductor", lambda module, _: partial(run_sharing_outputs, module)
        )
    made, init = [], compiled_graph.CompiledGraph.__init__
    monkeypatch.setattr(compiled_graph.CompiledGraph, "__init__", lambda self, *args: made.append(init(self, *args)))
    return made
