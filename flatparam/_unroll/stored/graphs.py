"""Tell one backward pass of a ``StoredRun`` from another.

Its files are named by the query and by the places of the inputs in the first step's graph, which are known at once.
Only running the stretches gives their whole graphs, so each file has checksums of those for ``verify=True``.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node

from ..._recompute.fingerprint import graph_fingerprint
from ..._recompute.subgraph import Subgraph
from ..._recompute.tape import summaries_behind
from ..._torch.autograd import Edge, accumulated_tensor, edge_of, edges_of, node_number, walk
from .files import Backward, checksum


def nodes_behind(outputs: Sequence[Tensor]) -> list[Node]:
    """Return the nodes of the graph of ``outputs``, but for its leaves, in the order in which they were made."""
    roots = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
    return sorted(walk(roots, lambda edge: accumulated_tensor(edge[0]) is None).nodes, key=node_number)


def graph_checksum(nodes: Sequence[Node], starts: Sequence[Tensor], inputs: Sequence[Tensor]) -> int:
    """Return a checksum of the way in which a stretch's ``nodes`` lead from its ``starts`` and from the ``inputs``.

    Two stretches can give the same values and yet other gradients, as when all the weights of the examples are 1.
    """
    positions = {node: position for position, node in enumerate(nodes)}
    wiring = [[(positions.get(below), output) for below, output in edges_of(node)] for node in nodes]
    graph = Subgraph(
        nodes=set(nodes),
        outputs=[],
        inputs=list(map(edge_of, starts)),
        first_input=None,
        captured_edges=list(map(edge_of, inputs)),
        captured=[],
        outside_nodes=set(),
    )
    return checksum([repr(wiring), graph_fingerprint(graph), summaries_behind(nodes)])


def positions_in_graph(inputs: Sequence[Tensor], roots: Sequence[Edge]) -> list[int]:
    """Return where a walk from the ``roots`` meets each input, or -1. It tells apart inputs that have equal values."""
    order = {edge: position for position, edge in enumerate(dict.fromkeys(roots))}

    def note(edge: Edge) -> bool:
        order.setdefault(edge, len(order))
        return True

    walk([node for node, _ in roots], note)
    return [order.get(edge_of(tensor), -1) for tensor in inputs]


def query_checksum(at_end: Backward, inputs: Sequence[Tensor], positions: Sequence[int], vector: Tensor) -> int:
    """Return the number in the names of a backward pass's files. Without a carry, it is as in format 1."""
    _, *beside_vector = at_end["cotangents"]
    used_of_carry = [index for index, cotangent in enumerate(beside_vector) if cotangent is not None]
    return checksum((at_end["cotangents"], at_end["gradients"], inputs, positions, vector, used_of_carry))
