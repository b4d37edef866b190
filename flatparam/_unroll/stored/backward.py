"""The backward pass of a ``StoredRun``, from its last stretch to its first. It goes on from its files after a kill."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._recompute.subgraph import with_history_of
from ..._torch.cuda_graphs import can_capture
from .files import Backward
from .forward import ForwardPass
from .graphs import graph_checksum, nodes_behind, query_checksum
from .queries import continue_backward
from .stretches import differentiable_in, without_values


class _Graph(NamedTuple):
    """A stretch that has run again. Its differentiable tensors have their history, and no values."""

    starts: list[Tensor]
    ends: list[Tensor]
    checksum: int


class BackwardPass:
    """Takes ``at_end``, which it uses up, to the start of the run. The ``inputs`` have these ``positions_in_graph``."""

    def __init__(self, forward: ForwardPass, at_end: Backward, inputs: Sequence[Tensor], positions: list[int]) -> None:
        self._forward = forward
        self._folder = forward.folder
        self._team = forward.team
        self._at_end = at_end
        self._inputs = inputs
        self._positions = positions
        self._prefix = f"grad-{query_checksum(at_end, inputs, positions, forward.end['vector']):08x}"

    def gradients(self, initial_tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """Return those of the inputs. The run began from ``initial_tensors``, which may be computed from them."""
        with self._folder.locked(self._prefix):
            self._go_back_from(self._stretches_left())
            at_start = self._folder.read(self._prefix, 0)
            gradients = continue_backward(at_start, initial_tensors, [], self._inputs, batched=False)["gradients"]
            self._delete_files()
        return gradients

    def _stretches_left(self) -> int:
        """Return how many stretches a stored pass has left to do. If it is not this program's, delete it."""
        count = self._forward.stretch_count
        # A rank deletes a file only when all have written the next. So all have the one that the slowest is at.
        own = min(self._folder.stretches(self._prefix), default=count)
        left = max(self._team.gather("looks for a stored backward pass", own))
        if left == count:
            return count
        if self._forward.verify and not self._has_same_graphs(range(left, count)):
            self._delete_files()
            return count
        self._at_end["cotangents"].clear()  # for their memory, since the file takes their place
        return left

    def _has_same_graphs(self, stretches: range) -> bool:
        stored = self._folder.read(self._prefix, stretches[0], mmap=True)["graphs"]
        found = []
        with self._team.bar("checking", self._steps_from(stretches[0])) as bar:
            for stretch in stretches:
                found.append(self._graph_of(stretch).checksum)
                bar.update(len(self._forward.steps_of(stretch)))
        # Format 1 has no checksums. Its files' names do tell the inputs apart, if each has a position.
        is_same = -1 not in self._positions if stored is None else found == stored
        return self._team.all("has checked a stored backward pass", is_same)

    def _go_back_from(self, stretches_left: int) -> None:
        forward, options = self._forward, self._forward.stretches.options
        replays = options.cuda_graph and can_capture(forward.end["vector"].device)
        batched = self._team.ranks is None and not (options.compile or replays)
        with self._team.bar("backward", forward.step_count, self._steps_from(stretches_left)) as bar:

            def on_backward(step: int) -> None:
                bar.update(max(forward.step_count - step - bar.n, 0))
                if options.on_backward is not None:
                    options.on_backward(step)

            for stretch in reversed(range(stretches_left)):
                graph = self._graph_of(stretch, on_backward)
                # Cotangents are as large as a start, so they wait in their file while the stretch runs forward.
                is_last = stretch + 1 == forward.stretch_count
                backward = self._at_end if is_last else self._folder.read(self._prefix, stretch + 1)
                if is_last:  # no query depends on the state, whose tensors come after the vector
                    backward["cotangents"][1:1] = [None] * (len(graph.ends) - len(backward["cotangents"]))
                backward = continue_backward(backward, graph.ends, graph.starts, self._inputs, batched=batched)
                if backward["graphs"] is not None:
                    backward["graphs"] = [graph.checksum, *backward["graphs"]]
                self._folder.write(self._prefix, stretch, backward)
                del graph, backward  # with the snapshots
                self._delete_files(keep=stretch)
                bar.update(self._steps_from(stretch) - bar.n)

    def _graph_of(self, stretch: int, on_backward: Callable[[int], object] | None = None) -> _Graph:
        result = self._forward.run_again(stretch, on_backward=on_backward, values_only=False)
        ends = differentiable_in(result.end)
        nodes = nodes_behind(ends)
        self._forward.stretches.refuse_hidden_state(nodes)
        checksum = graph_checksum(nodes, result.leaves, self._inputs)
        return _Graph(result.leaves, [with_history_of([end], [without_values(end)])[0] for end in ends], checksum)

    def _steps_from(self, stretch: int) -> int:
        return max(self._forward.step_count - stretch * self._forward.stretches.every, 0)

    def _delete_files(self, *, keep: int | None = None) -> None:
        self._team.wait(f"has stored its backward pass up to stretch {keep}")
        self._folder.delete(self._prefix, keep=() if keep is None else [keep])
