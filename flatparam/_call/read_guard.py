"""Notice model code that reads the module's own weights where it should have had those of a call.

In a forward pass, that is a weight taken from a closure or a saved reference. In a backward pass, it is a hook that
reads ``self.weight``: hooks are not run inside their call again.
"""

import weakref
from typing import NamedTuple

from torch import Tensor

from .._torch.engine import running_node_number
from .._torch.graph import metadata_of
from .._torch.modes import in_autograd_function
from . import scope


class _CallNodes(NamedTuple):
    key: object  # the model's
    numbers: range  # of the graph nodes that a call with a supplied vector made


class _Token:
    """Lives for as long as some of a call's graph does."""


# Threads and the collector change it at any time. A plain dict can be copied atomically, and a weak one cannot.
_calls_with_graphs: dict[weakref.ref[_Token], _CallNodes] = {}


def note_nodes(key: object, numbers: range, tensors: list[Tensor]) -> None:
    """Remember that a call of the model ``key`` made these nodes, until the graphs of all ``tensors`` have gone."""
    token = _Token()
    nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    for node in nodes:
        metadata_of(node)[token] = None
    _calls_with_graphs[weakref.ref(token, _calls_with_graphs.pop)] = _CallNodes(key, numbers)


def bypasses_call(key: object) -> bool:
    """Whether reading the own weights of the model ``key`` now would make a call's result or gradient wrong.

    They have the wrong values if a vector was supplied, and inside a custom Function they get no gradient.
    """
    for call in reversed(scope.current().calls):
        if call.key is key:
            return call.vector is not None or (in_autograd_function() and bool(call.representative_weights()))
    number = running_node_number()
    if number is None:
        return False
    return any(nodes.key is key and number in nodes.numbers for nodes in list(_calls_with_graphs.values()))
