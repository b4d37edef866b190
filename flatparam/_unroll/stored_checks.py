"""Tell whether a ``StoredRun``'s files come from the run that this process would compute."""

import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .._recompute.fingerprint import fingerprint, fingerprints_agree, graph_fingerprint
from .._recompute.subgraph import Subgraph
from .._recompute.tape import summaries_behind
from .._torch.autograd import Edge, accumulated_tensor, edges_of, node_number, walk
from .._torch.settings import RandomData
from .._torch.trees import is_inexact, tensors_in
from .step import LoopState
from .stored_files import Backward, Start, checksum


def machine(device: torch.device) -> str:
    """Return what decides how a run on ``device`` rounds."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"torch {torch.__version__} on {name}, with {torch.get_num_threads()} threads of {cpu}"


def ends_agree(found: LoopState, losses: Tensor, stored: Start, origin: Tensor, *, same_rounding: bool) -> bool:
    """Whether a stretch that began at the vector ``origin``, and had these ``losses``, has ended as ``stored``."""
    ours = [losses, *tensors_in((found.state, found.carry))]
    theirs = [stored["losses"][-len(losses) :], *tensors_in((stored["state"], stored["carry"]))]
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return False
    results = [_agree(found.vector, stored["vector"], origin, same_rounding)]
    if same_rounding:  # otherwise a loss near zero, or a small moment, may be far off through rounding alone
        results += [_agree(one, other, None, True) for one, other in zip(ours, theirs, strict=True)]
    return all(results)


def _agree(found: Tensor, stored: Tensor, origin: Tensor | None, same_rounding: bool) -> bool:
    found, stored = found.detach().to_dense(), stored.to_dense().to(found.device)
    if not is_inexact(found) or (found.dtype == stored.dtype and torch.equal(found, stored)):
        return torch.equal(found, stored)
    ours, theirs = fingerprint(found, origin), fingerprint(stored, origin)
    if same_rounding:
        return bool(fingerprints_agree(ours[None], theirs[None], found.dtype))
    # Entry 0 of a fingerprint is the norm, here of the vector's change.
    tolerance = min(10 * torch.finfo(found.dtype).eps ** 0.5, 0.05)
    both_diverged = not (ours[0].isfinite() or theirs[0].isfinite())
    return both_diverged or bool(((ours - theirs).abs() <= tolerance * theirs[0].abs()).all())


def differing_generators(one: RandomData, other: RandomData) -> set[str]:
    """Return the names of the generators that both have, in different states."""
    pairs: dict[str, Any] = {name: (state, dict(other)[name]) for name, state in one.items()}
    return {
        name
        for name, (ours, theirs) in pairs.items()
        if ours is not None and theirs is not None
        if not (torch.equal(ours, theirs) if isinstance(ours, Tensor) else ours == theirs)
    }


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
    graph = Subgraph(set(nodes), [], list(map(edge_of, starts)), None, list(map(edge_of, inputs)), [], set())
    return checksum([repr(wiring), graph_fingerprint(graph), summaries_behind(nodes)])


def edge_of(tensor: Tensor) -> Edge:
    node, output_number, *_ = get_gradient_edge(tensor)
    return node, output_number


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
    used_of_carry = [index for index, cotangent in enumerate(at_end["cotangents"]) if index and cotangent is not None]
    return checksum((at_end["cotangents"], at_end["gradients"], inputs, positions, vector, used_of_carry))
