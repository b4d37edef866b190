"""Direct feedback alignment: the error at the model's output goes straight to each chosen layer.

This file has the call hook and its matrices. direct_call.py connects the layers to the output in one call.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._call.hooks import EditableCall
from .._layers.refusal import refuse_backward
from .._messages import describe, did_you_mean
from .._model.flat_module import FlatModule
from .._stored.names import stored
from .._torch.modules import join, with_forward_hook
from .._torch.transforms import tree_map_only, untransformed, version
from .._torch.types import PyTree
from .direct_call import FeedbackCall, MatrixSpec
from .draws import check_generator, warn_if_redrawn
from .handle import Handle, device_of, module_of

_SEED_BUFFER = "feedback_seed"


def direct_feedback(net: nn.Module, *module_names: str, generator: torch.Generator | None = None) -> Handle:
    """Send the model's output error to each named submodule's output through a fixed random matrix (Nøkland, 2016).

    This replaces the backpropagated error there; below that point, backpropagation goes on as usual. Call it once,
    before the training loop: each call draws new matrices. A matrix is uniform with variance ``1 / outputs``. Its size
    is known only in a call, so the ``state_dict`` holds its seed, as ``<name>.feedback_seed``.

    The model returns one tensor, or a mapping such as a ``transformers`` output. Then the error is that of its
    ``logits``, or else its ``last_hidden_state``, and all the tokens of a sequence share one matrix. Each submodule
    returns a tensor, or a tuple that starts with one. All these tensors have the batch first.

    Args:
        net: Any module, ordinary or flat.
        module_names: The submodules' names, as in ``named_modules()`` of the ordinary model.
        generator: For the random numbers, in place of the global generator.

    Returns:
        A handle, as from ``substitute``.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    >>> handle = fp.direct_feedback(model, "1")
    >>> model(torch.randn(5, 4)).square().sum().backward()
    """
    module = module_of(net)
    check_generator(generator)
    names = _resolve_submodules(module, module_names)
    seed_device = "cpu" if generator is None else generator.device
    seeds = torch.randint(2**31, (len(names),), generator=generator, device=seed_device)
    buffers = {
        join(name, _SEED_BUFFER): seed.to(device_of(module.get_submodule(name), module), copy=True)
        for name, seed in zip(names, seeds, strict=True)
    }
    handle = Handle(net, [_DirectFeedback(names)], buffers)
    warn_if_redrawn("direct_feedback", module, buffers, generator)
    return handle


def _resolve_submodules(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Check ``names``, and return one for each distinct submodule."""
    if not names:
        raise ValueError(
            "module_names is empty. Name the submodules whose outputs get feedback, such as the activations."
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    flat_prefixes = tuple(f"{path}." for path, module in modules.items() if isinstance(module, FlatModule))
    for name in names:
        if not isinstance(name, str) or name not in modules:
            raise ValueError(
                f"no submodule is named {describe(name)}.{did_you_mean(str(name), modules)} Give each name in full, "
                "as an argument of its own."
            )
        if (
            isinstance(modules[name], nn.ModuleList | nn.ModuleDict)
            and type(modules[name]).forward is nn.Module.forward
        ):
            raise ValueError(f"{name!r} is a container, which has no output. Name the submodules in it.")
        if f"{name}.".startswith(flat_prefixes):
            raise TypeError(f"{name!r} is a FlatModule, or is in one. Flatten the whole model, or none of it.")
    # A submodule named twice keeps its first name and its last position, which decides its seed in every release.
    name_of = {modules[name]: name for name in reversed(names)}
    distinct = list(reversed(name_of.values()))
    for name in distinct:
        if hasattr(modules[name], _SEED_BUFFER):
            raise ValueError(f"{name!r} already gets direct feedback. Call remove() on its handle first.")
    return distinct


class _DrawnMatrix(NamedTuple):
    matrix: Tensor
    seed: int
    seed_buffer: Tensor  # where the seed was last read
    seed_version: int

    def is_from(self, seed_buffer: Tensor) -> bool:
        return seed_buffer is self.seed_buffer and version(seed_buffer) == self.seed_version


@stored("direct feedback")
class _DirectFeedback:
    """The call hook of ``direct_feedback``.

    Pickles hold its attributes' names. Old ones also name this module and class, so do not move it.
    """

    priority = 2
    needs_output = True

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._matrices: dict[MatrixSpec, _DrawnMatrix] = {}

    def buffers_by_layer(self) -> dict[str, list[str]]:
        return {name: [join(name, _SEED_BUFFER)] for name in self.names}

    def bind(self, call: EditableCall, layers: Mapping[str, nn.Module], buffers: Mapping[str, Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        root_is_running = "" in layers
        if not root_is_running:
            call.finishers.append(_refuse_backward_from_part)
            return
        for name in self.names:
            if name not in layers:
                raise RuntimeError(
                    f"{name!r} gets direct feedback, but the model's output cannot reach it. It has been replaced, or "
                    "it is or lies in a module that has its own fully_shard, DataParallel or direct_feedback. Undo "
                    "that, or call remove() on the handle."
                )
        feedback_call = FeedbackCall(self.names, call.step_context, partial(self._matrix, buffers))
        for name in self.names:
            forward_hook = partial(feedback_call.block_gradient, name)
            call.extra_assignments.append(partial(with_forward_hook, layers[name], forward_hook))
        call.finishers.append(feedback_call.connect_output)

    def _matrix(self, buffers: Mapping[str, Tensor], spec: MatrixSpec) -> Tensor:
        """Return the feedback matrix. It is cached until its seed changes, as when a ``state_dict`` is loaded."""
        seed_buffer = buffers[join(spec.name, _SEED_BUFFER)]
        drawn = self._matrices.get(spec)
        # Reading a seed from a GPU makes the host wait, so there it is read only after a write.
        if drawn is not None and not seed_buffer.is_cpu and drawn.is_from(seed_buffer):
            return drawn.matrix
        with untransformed():
            seed = int(seed_buffer)
            matrix = drawn.matrix if drawn is not None and drawn.seed == seed else _draw_matrix(spec, seed)
        self._matrices[spec] = _DrawnMatrix(matrix, seed, seed_buffer, version(seed_buffer))
        return matrix

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_matrices": {}}


def _refuse_backward_from_part(output: PyTree) -> PyTree:
    message = (
        "direct_feedback needs the output of the module that it was given, but only a part of that module was called. "
        "Call the whole module, or give direct_feedback the part whose output has the error."
    )
    return tree_map_only(Tensor, lambda each: refuse_backward(each, message) if each.requires_grad else each, output)


def _draw_matrix(spec: MatrixSpec, seed: int) -> Tensor:
    # Integers from the CPU generator are the same on every rank, device and release.
    generator = torch.Generator().manual_seed(seed)
    integers = torch.randint(2**24, (spec.output_features, spec.hidden_features), generator=generator, device="cpu")
    uniform = (integers.double() + 0.5) / 2**23 - 1  # in (-1, 1), so with variance 1/3
    return (uniform * (3 / spec.output_features) ** 0.5).to(spec.device, spec.dtype)
