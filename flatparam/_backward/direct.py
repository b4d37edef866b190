"""Direct feedback alignment: the output's error goes straight to each chosen layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._call.call import Call
from .._call.scope import StepContext
from .._messages import describe, did_you_mean
from .._model.flat_module import FlatModule, state_of
from .._stored.names import stored
from .._torch.modules import join, with_forward_hook
from .._torch.transforms import untransformed
from .._undo import Assignment
from .handle import Handle, check_net
from .second_order import guarded, rule_applies


def direct_feedback(net: FlatModule, *module_names: str, generator: torch.Generator | None = None) -> Handle:
    """Give each named submodule's output the model's output error through a fixed random matrix (Nøkland, 2016).

    That takes the place of the backpropagated error there; below it, backpropagation goes on as usual. The
    model and these submodules must each return one tensor, with the batch first. A matrix is uniform with
    variance ``1 / outputs``. Its size is known only in a call, so the ``state_dict`` holds its seed, as
    ``<name>.feedback_seed``.

    Args:
        net: A FlatModule.
        module_names: The submodules' names, as in ``net.module.named_modules()``.
        generator: For the random numbers, in place of the global generator.

    >>> net = fp.flatten(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    >>> handle = fp.direct_feedback(net, "1")
    >>> net(torch.randn(5, 4)).square().sum().backward()
    """
    check_net(net)
    if not module_names:
        raise ValueError(
            "module_names is empty. Name the submodules whose outputs get feedback, such as the activations."
        )
    modules = dict(net.module.named_modules(remove_duplicate=False))
    del modules[""]
    for name in module_names:
        if not isinstance(name, str) or name not in modules:
            raise ValueError(f"no submodule is named {describe(name)}.{did_you_mean(str(name), modules)}")
    names = list({modules[name]: name for name in reversed(module_names)}.values())[::-1]
    if taken := [name for name in names if hasattr(modules[name], "feedback_seed")]:
        raise ValueError(f"{taken[0]!r} already gets direct feedback. Call remove() on its handle first.")
    hook = _DirectFeedback(names)
    seeds = torch.randint(2**31, (len(names),), generator=generator, device=generator.device if generator else "cpu")
    device = state_of(net).storage.vector.device
    constants = {name: seed.to(device, copy=True) for name, seed in zip(hook.constants, seeds, strict=True)}
    return Handle(net, [hook], constants)


@stored("direct feedback")
class _DirectFeedback:
    priority = 2

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.constants = [join(name, "feedback_seed") for name in names]
        self._matrices: dict[tuple[Any, ...], tuple[int, Tensor]] = {}

    def bind(self, call: Call) -> None:
        if torch.is_grad_enabled():
            taps = _Taps(self, call)
            call.entries += [partial(taps.hook, name) for name in self.names]
            call.finishers.append(taps.finish)

    def matrix(self, name: str, seed: Tensor, inputs: int, outputs: int, like: Tensor) -> Tensor:
        with untransformed():
            key, number = (name, inputs, outputs, like.dtype, like.device), int(seed)
            if key not in self._matrices or self._matrices[key][0] != number:
                # Integers from the CPU generator are the same on every rank, device and release.
                draws = torch.randint(
                    2**24, (outputs, inputs), generator=torch.Generator().manual_seed(number), device="cpu"
                )
                uniform = (draws.double() + 0.5) / 2**23 - 1
                self._matrices[key] = number, (uniform * (3 / outputs) ** 0.5).to(like.device, like.dtype)
            return self._matrices[key][1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_matrices": {}}


class _Taps:
    """Cuts the graph above each tapped output, and joins it to the model's output instead."""

    def __init__(self, feedback: _DirectFeedback, call: Call) -> None:
        self._feedback = feedback
        self._module = call.slots.module
        self._step = call.step
        self._seeds = {name: call.lookup(path) for name, path in zip(feedback.names, feedback.constants, strict=True)}
        self._taps: list[tuple[str, Tensor]] | None = []

    def hook(self, name: str) -> Assignment:
        return with_forward_hook(self._module.get_submodule(name), partial(self._tap, name))

    def _tap(self, name: str, module: nn.Module, args: Any, output: Any) -> Tensor:
        _check_output(output, f"submodule {name!r}")
        if self._taps is not None:  # None when a checkpoint recomputes
            self._taps.append((name, output))
        return _Cut.apply(self._step, output)

    def finish(self, output: Any) -> Tensor:
        taps, self._taps = self._taps or [], None
        _check_output(output, "the model")
        for name, hidden in taps:
            if hidden.shape[0] != output.shape[0]:
                raise ValueError(
                    f"direct_feedback needs the batch first, but {name!r} gives shape {tuple(hidden.shape)} and the "
                    f"model {tuple(output.shape)}. Name a submodule whose output has the batch as its first dimension."
                )
            sizes = hidden.shape[1:].numel(), output.shape[1:].numel()
            output = _Project.apply(
                self._step, output, hidden, self._feedback.matrix(name, self._seeds[name], *sizes, hidden)
            )
        return output


def _check_output(output: object, source: str) -> None:
    if not isinstance(output, Tensor) or output.dim() < 2:
        raise TypeError(
            f"direct_feedback needs {source} to return one tensor of shape (batch, ...), got {describe(output)}."
        )


class _Cut(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(step: StepContext | None, hidden: Tensor) -> Tensor:
        return hidden.clone()  # the next layer may work in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.step = inputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None if rule_applies(ctx.step) else grad


class _Project(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(step: StepContext | None, output: Tensor, hidden: Tensor, matrix: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.step, _, hidden, ctx.matrix = inputs
        ctx.save_for_backward(hidden)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> Any:
        if not rule_applies(ctx.step):
            return None, error, None, None
        (hidden,) = ctx.saved_tensors
        feedback = (error.flatten(1).to(hidden.dtype) @ ctx.matrix).view(hidden.shape)
        return None, guarded(error, ctx.step, hidden), guarded(feedback, ctx.step, hidden), None
