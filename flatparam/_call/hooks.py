"""Call hooks, which backward rules are made of, and how a model's layers keep them.

A call hook is flatparam's own, and none of torch's hooks. The module that it is added to is its *root*. Each layer
that it acts on, and each of their ancestors up to the root, keeps an ``Attachment``. So whichever of them runs, also
as a copy or under a new parent, a walk of its submodules finds the call hooks again.

There are two kinds of path. A hook, an ``Attachment`` and a ``Binding`` have paths from the hook's root, as they were
when it was added. A call has paths from the module that is being called.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._layers.intercept import WeightHandler
from .._stored.names import stored
from .._torch.dtensors import is_fsdp_module
from .._torch.module_wrapper import ModuleWrapper
from .._torch.modules import buffer_slots, child_slots, join, key_of, split_path
from .._torch.types import PyTree
from .._undo import Assignment
from .step_context import StepContext

# The attribute in which a layer keeps a tuple of its attachments. Pickles hold this name.
ATTACHMENTS = "_flatparam_hooks"


class EditableCall(Protocol):
    """What a hook may change in a call. ``HookedCall`` documents these members."""

    step_context: StepContext | None
    originals: dict[str, Tensor]
    weights: dict[str, Tensor]
    handlers: dict[str, WeightHandler]
    extra_assignments: list[Callable[[], Assignment]]
    finishers: list[Callable[[PyTree], PyTree]]

    def add_weight(self, layer: nn.Module, key: str) -> str: ...


class CallHook(Protocol):
    """Changes every call of a model until it is removed."""

    priority: int  # hooks are bound from the lowest to the highest
    needs_output: bool  # whether it works on the output of its root

    def buffers_by_layer(self) -> dict[str, list[str]]:
        """Map the path of each layer that it acts on to the paths of the buffers that this layer needs."""

    def bind(self, call: EditableCall, layers: Mapping[str, nn.Module], buffers: Mapping[str, Tensor]) -> None:
        """Change ``call``, which has not run yet. ``layers`` are the hook's layers that it includes, by path."""


@stored("hook attachment")
@dataclass(eq=False)
class Attachment:
    """A hook, as one layer keeps it. Paths are from the hook's root. Pickles hold these field names."""

    hook: CallHook
    path: str  # of this layer
    own_buffers: list[str]
    # A tied weight's buffer is on just one of its layers. On the others, this maps the buffer's path to that layer.
    other_buffers: dict[str, nn.Module] = field(default_factory=dict)

    @property
    def is_root(self) -> bool:
        return not self.path


def attachments_of(layer: nn.Module) -> tuple[Attachment, ...]:
    return vars(layer).get(ATTACHMENTS, ())


def attachments_in(module: nn.Module) -> list[tuple[nn.Module, Attachment]]:
    return [(layer, attachment) for layer in module.modules() for attachment in attachments_of(layer)]


def make_attachments(module: nn.Module, hook: CallHook) -> list[tuple[nn.Module, Attachment]]:
    """Return the attachment that each layer needs if ``hook`` is added to ``module``."""
    attachments: dict[nn.Module, Attachment] = {}
    for path, buffer_paths in hook.buffers_by_layer().items():
        attachment = attachments[module.get_submodule(path)] = Attachment(hook, path, [])
        for buffer_path in buffer_paths:
            owner_path, _ = split_path(buffer_path)
            if owner_path == path:
                attachment.own_buffers.append(buffer_path)
            else:
                attachment.other_buffers[buffer_path] = module.get_submodule(owner_path)
    # Now the ancestors. In reverse, children come before parents. With duplicates, a shared layer marks all of those.
    for path, layer in reversed(list(module.named_modules(remove_duplicate=False))):
        if layer not in attachments and any(child in attachments for child in layer.children()):
            attachments[layer] = Attachment(hook, path, [])
    return list(attachments.items())


def hook_buffer_paths(layers: Mapping[str, nn.Module]) -> list[str]:
    """Return the paths of the buffers that hooks have added to ``layers``, which are given by path."""
    return [
        join(path, key_of(buffer_path))
        for path, layer in layers.items()
        for attachment in attachments_of(layer)
        for buffer_path in attachment.own_buffers
    ]


def hooked_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the layers whose hooks a call of ``module`` binds, by their paths from ``module``."""
    paths: dict[nn.Module, str] = {}
    for path, layer in _walk(module, ""):
        if attachments_of(layer):
            paths.setdefault(layer, path)
    return {path: layer for layer, path in paths.items()}


def _walk(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    for key, child in child_slots(module).items():
        if child is not None and not _binds_for_itself(child):
            yield from _walk(child, join(path, key))


def _binds_for_itself(module: nn.Module) -> bool:
    """Whether an outer call must leave ``module`` to start a call of its own.

    A wrapper supplies its weights only when it is called. And a hook that needs its root's output gets that of a call.
    """
    if isinstance(module, (ModuleWrapper, nn.DataParallel, DistributedDataParallel)) or is_fsdp_module(module):
        return True
    return any(attachment.hook.needs_output and attachment.is_root for attachment in attachments_of(module))


class Binding(NamedTuple):
    """A hook, and the arguments for its ``bind``."""

    hook: CallHook
    layers: dict[str, nn.Module]
    buffers: dict[str, Tensor]


def bindings_of(layers: Mapping[str, nn.Module]) -> list[Binding]:
    """Return the hooks of ``layers`` in order, each with the buffers as they are now."""
    bindings: dict[CallHook, Binding] = {}
    for layer in layers.values():
        for attachment in attachments_of(layer):
            if attachment.hook not in bindings:
                bindings[attachment.hook] = Binding(attachment.hook, {}, {})
            binding = bindings[attachment.hook]
            binding.layers[attachment.path] = layer
            for path in attachment.own_buffers:
                binding.buffers[path] = buffer_at(layer, path)
            for path, owner in attachment.other_buffers.items():
                # In a replica, ``owner`` is still the original layer, so the replica's own buffer comes first.
                binding.buffers.setdefault(path, buffer_at(owner, path))
    return sorted(bindings.values(), key=lambda binding: binding.hook.priority)


def buffer_at(owner: nn.Module, path: str) -> Tensor:
    """Return the buffer that a hook knows by ``path``, from the layer that has it."""
    buffer = buffer_slots(owner)[key_of(path)]
    assert buffer is not None
    return buffer
