"""A quantised linear layer of which some entries train, or have been trained.

Its weight cannot hold trained values. So those lie beside it: in the leaves, and in *patches* for entries that are no
longer selected or have come from a delta. Each call dequantises the weight, writes both over it, and runs the ordinary
product. That equals the dequantised twin for any selection, and needs no second product, as an adapter does. The dense
copy is dropped after the call, and the backward pass makes it again.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from .._ops.handlers import operation_name
from .._ops.layer_calls import PARSERS, LayerCall, Linear
from .._ops.ruled import PRODUCTS
from .._selection.regions import Region, whole_region
from .._torch.copying import Addition, LayerHook, watch_custom_copies
from .._torch.distributed import copy_into, unsharded
from .._torch.modes import autocast_dtype
from .._torch.transforms import compiling_or_transformed, in_vmap_or_forward_mode
from .._torch.types import Args, Context, Gradients, Kwargs, TorchFunction
from . import history
from .delta_format import Part, Target, decode_parts, encode_parts
from .fingerprints import fingerprint
from .gradients import Attach, SliceHandler
from .quantised import can_dequantise, dense_dtype, dense_shape, dequantise, packed_values
from .sliced_weight import SlicedWeight

# The attribute in which a layer keeps its QuantisedLayer.
_ATTRIBUTE = "_flatparam_quantised"
_LINEAR = Linear()
_CPU = torch.device("cpu")
_TRANSPOSES = {"T", "mT", "t", "transpose"}
Patches = list[tuple[Region, Tensor]]


class QuantisedSlices(SlicedWeight):
    """The leaves of a quantised weight. They are the only copy of their entries, so there is nothing to reconcile."""

    def __init__(
        self,
        layer: nn.Module,
        key: str,
        name: str,
        weight: Tensor,
        regions: Sequence[Region],
        leaves: Mapping[str, Tensor],
    ) -> None:
        super().__init__(layer, key, name, weight, regions, leaves)
        self.shape = dense_shape(weight)
        self.copies.last_written = []
        self._is_adopted = False

    @property
    def leaves(self) -> list[Tensor]:
        """They are looked up each time, because a conversion, ``flatten`` or FSDP2 may have replaced them."""
        layer = self.layer()
        slots = layer._parameters if self._is_adopted and layer is not None else {}
        return [slots.get(key, own) for key, own in zip(self.leaf_keys, self.copies.leaves, strict=True)]

    def is_in_place(self) -> bool:
        return is_dynamo_compiling() or can_dequantise(self.layer(), self.key)  # the compiler cannot tell

    def adopt(self, weight: Tensor) -> None:
        (quantised_layer_of(self.layer()) or QuantisedLayer(self.layer()).install()).sliced = self
        self._is_adopted = True
        self.mark_leaves()

    def release(self) -> None:
        quantised = quantised_layer_of(self.layer())
        if quantised is not None and quantised.sliced is self:
            self.copies.leaves = self.leaves
            self._is_adopted = False
            quantised.sliced = None

    def keep_values(self) -> None:
        if (quantised := quantised_layer_of(self.layer())) is not None:
            quantised.store_patches(quantised.values(), self.regions)

    def set_regions(self, regions: list[Region], values: list[Tensor]) -> None:
        super().set_regions(regions, values)
        self.copies.last_written = []


class QuantisedLayer(Addition):
    """The ``forward`` of ``layer``, which has a quantised ``weight``."""

    def __init__(self, layer: nn.Module, patches: Sequence[tuple[Region, Tensor]] = ()) -> None:
        super().__init__(layer)
        self.sliced: QuantisedSlices | None = None
        # Each list is replaced and never edited, because a backward pass needs the one that its forward pass had.
        self.patches: Patches = list(patches)  # on the CPU or the weight's device. Where they overlap, they agree.
        self.base_patches: Patches | None = None  # within ``base_weights``: the base's values of all that has changed
        self._loaded: list[Part] | None = None  # while ``load_state_dict`` runs
        self._note_weight()

    def install(self) -> "QuantisedLayer":
        layer = self.layer()
        vars(layer).update({_ATTRIBUTE: self, _forward_attribute(layer): self})
        layer.register_state_dict_post_hook(LayerHook(layer, self._after_state_dict))
        layer.register_load_state_dict_pre_hook(LayerHook(layer, self._before_load))
        layer.register_load_state_dict_post_hook(LayerHook(layer, self._after_load))
        layer.register_forward_pre_hook(LayerHook(layer, self._before_forward))
        watch_custom_copies(layer)
        return self

    def values(self) -> Tensor:
        """Return a dense copy of the weight, with the trained values."""
        regions, leaves = self._slices()
        return _dense(self.layer().weight, self._patches_on_device(), regions, [unsharded(leaf) for leaf in leaves])

    def store_patches(self, values: Tensor, regions: Sequence[Region]) -> None:
        """Have the patches cover ``regions`` too, and take their values from the dense tensor ``values``."""
        covered = history.union([*(region.to(_CPU) for region, _ in self.patches), *regions], values.shape)
        with torch.inference_mode(False):
            on_device = [region.to(values.device) for region in covered]
            self.patches = [(region, region.read(values).clone()) for region in on_device]

    def _slices(self) -> tuple[list[Region], list[Tensor]]:
        if self.sliced is None or self.base_patches is not None:
            return [], []
        return self.sliced.copies.regions_on(self.layer().weight.device), self.sliced.leaves

    def _patches_on_device(self) -> Patches:
        device = self.layer().weight.device
        if any(values.device != device for _, values in self.patches):  # ``to()`` does not come here
            self.patches = [(region.to(device), values.to(device)) for region, values in self.patches]
        if self.base_patches is None:
            return self.patches
        return [*self.patches, *((region.to(device), values.to(device)) for region, values in self.base_patches)]

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer()
        # bitsandbytes computes in a dtype of the layer's, and gives the result that of the input.
        is_cast = hasattr(layer, "compute_dtype")
        x = input.to(layer.compute_dtype or input.dtype) if is_cast else input
        x = x.to(autocast_dtype(x))
        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        regions, leaves = self._slices()
        make_dense = partial(_dense, layer.weight, self._patches_on_device())
        if is_dynamo_compiling():  # without a checkpoint, the compiler would save the dense weight
            output = checkpoint(_in_plain_operations, make_dense, regions, x, bias, *leaves, use_reentrant=False)
        elif compiling_or_transformed() or in_vmap_or_forward_mode():
            output = _in_plain_operations(make_dense, regions, x, bias, *leaves)
        else:
            parts = [_LINEAR.region_input(x, region) for region in regions]
            # A strided view is copied, because saving it would keep all of the input alive.
            region_inputs = [x if part is x else part.contiguous() for part in parts]
            output = _QuantisedLinear.apply(make_dense, regions, x, bias, *region_inputs, *leaves)
        return output.to(input.dtype) if is_cast else output

    def _before_forward(self, layer: nn.Module, *_: object) -> None:
        if layer is not self.layer():
            raise RuntimeError("a quantised layer with trained entries cannot run under DataParallel. Use DDP.")
        if is_dynamo_compiling():
            return
        if can_dequantise(layer, "weight") and packed_values(layer.weight).data_ptr() == self._address:
            self._guard_weight()  # a conversion may have given the layer a new weight object
            return
        if not (can_dequantise(layer, "weight") and fingerprint(packed_values(layer.weight)) == self._fingerprint):
            raise RuntimeError(
                "the quantised weight of a layer with trained entries has been replaced, as by peft's "
                "merge_and_unload, or sharded. Under FSDP2, pass it in ignored_params. To merge, load fp.delta(model) "
                "into a dense model."
            )
        self._note_weight()  # it has only been moved or copied

    def _note_weight(self) -> None:
        packed = packed_values(self.layer().weight)
        self._address, self._fingerprint = packed.data_ptr(), fingerprint(packed)
        self._guard_weight()

    def _guard_weight(self) -> None:
        weight = self.layer().weight
        if hasattr(weight, "__tensor_flatten__") and not isinstance(vars(weight).get("__torch_function__"), _Guard):
            vars(weight)["__torch_function__"] = _Guard(type(weight))

    # A ``state_dict`` has the trained entries beside the weight, under the keys of a delta.

    def _after_state_dict(self, layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
        values = self.values()
        regions = [*(region.to(_CPU) for region, _ in self.patches), *(self.sliced.regions if self.sliced else ())]
        parts = [
            Part(prefix + "weight", values.shape, region, region.to(values.device).read(values).clone())
            for region in history.union(regions, values.shape)
        ]
        state_dict.update(encode_parts(parts))

    def _before_load(self, layer: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
        name, weight = prefix + "weight", self.layer().weight
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(name + "/")}
        targets = {name: Target(dense_shape(weight), dense_dtype(weight))}
        self._loaded = decode_parts(own, targets) if own or name in state_dict else None

    def _after_load(self, layer: nn.Module, *_: object) -> None:
        parts, self._loaded = self._loaded, None
        if parts is None:
            return
        self._note_weight()
        values = dequantise(layer.weight)
        if (record := history.record_of(layer, "weight")) is not None:
            for part in parts:
                history.add(record, part.region, values)
        for part in parts:
            part.region.to(values.device).write(values, part.values.to(values.device))
        self.patches = []
        self.store_patches(values, [part.region for part in parts])
        for region, leaf in zip(*self._slices(), strict=True):
            loaded, present = region.read(values).reshape(leaf.shape), unsharded(leaf)
            copy_into(leaf, torch.where(present.to(loaded.dtype) == loaded, present, loaded))


def quantised_layer_of(layer: nn.Module) -> QuantisedLayer | None:
    return vars(layer).get(_ATTRIBUTE)


def _forward_attribute(layer: nn.Module) -> str:
    """Accelerate's own ``forward`` moves the input to the layer's device, and then calls ``_old_forward``."""
    return "_old_forward" if hasattr(layer, "_hf_hook") else "forward"


def check_runs_own_forward(name: str, layer: nn.Module, parent: nn.Module) -> None:
    """Raise unless a ``QuantisedLayer`` on ``layer`` would be what computes with its weight ``name``."""
    forward = vars(layer).get(_forward_attribute(layer))
    is_own = forward is None or isinstance(forward, QuantisedLayer) or forward == type(layer).forward.__get__(layer)
    if not is_own or isinstance(parent, nn.MultiheadAttention):
        raise TypeError(
            f"{name!r} is quantised, and its layer's own forward is replaced or is never called, so it cannot take "
            "trained entries. Keep that layer unquantised."
        )


def _dense(weight: Tensor, patches: Patches, regions: Sequence[Region], leaves: Sequence[Tensor]) -> Tensor:
    dense = dequantise(weight)
    for region, values in (*patches, *zip(regions, leaves, strict=True)):
        region.write(dense, values.reshape(region.shape))
    return dense


_MakeDense = Callable[[Sequence[Region], Sequence[Tensor]], Tensor]


def _in_plain_operations(
    make_dense: _MakeDense, regions: Sequence[Region], input: Tensor, bias: Tensor | None, *leaves: Tensor
) -> Tensor:
    weight = make_dense([], []).to(input.dtype)
    return SliceHandler(weight, regions, leaves, is_reconciled=False).apply(LayerCall(_LINEAR, input, weight, bias))


class _QuantisedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        make_dense: _MakeDense,
        regions: Sequence[Region],
        input: Tensor,
        bias: Tensor | None,
        *per_region: Tensor,
    ) -> Tensor:
        """``per_region`` has the part of the input that each region needs, and then each one's leaf."""
        ctx.make_dense = make_dense
        ctx.regions = regions
        ctx.save_for_backward(*per_region)
        weight = make_dense(regions, per_region[len(regions) :]).to(input.dtype)
        ctx.shape = weight.shape
        # Detached, because autograd forbids in-place operations on a view made in here.
        return _LINEAR.forward(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        regions, saved = ctx.regions, ctx.saved_tensors
        region_inputs, leaves = saved[: len(regions)], saved[len(regions) :]
        grad_leaves = [
            _region_gradient(grad, part, region, ctx.shape).reshape(leaf.shape)
            for region, part, leaf in zip(regions, region_inputs, leaves, strict=True)
        ]
        _, _, needs_input, needs_bias = ctx.needs_input_grad[:4]
        grad_input = grad_bias = None
        if needs_input:
            with torch.no_grad():
                weight = ctx.make_dense(regions, leaves).to(grad.dtype)
            if torch.is_grad_enabled():  # at second order, the input's gradient depends on the leaves
                weight = Attach.apply(weight, regions, *leaves)
            grad_input = grad @ weight
        if needs_bias:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0)
        return None, None, grad_input, grad_bias, *[None] * len(regions), *grad_leaves


def _region_gradient(grad: Tensor, region_input: Tensor, region: Region, shape: torch.Size) -> Tensor:
    unused = grad  # a linear layer does not read its weight here
    if _LINEAR.supports_region_gradient(region):
        return _LINEAR.region_gradient(grad, region_input, unused, region)
    return region.read(_LINEAR.region_gradient(grad, region_input, unused, whole_region(shape)))


class _Guard:
    """The ``__torch_function__`` of one torchao weight. A product with it outside its layer would lack the training."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __call__(
        self, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func in PARSERS or operation_name(func) in PRODUCTS | _TRANSPOSES:
            raise RuntimeError(
                f"a quantised weight with trained entries went into {operation_name(func)} outside its layer, where it "
                "has only the base's values. Call the layer, or keep it unquantised."
            )
        return self._kind.__torch_function__(func, types, args, kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._kind, "__torch_function__")  # a copy of the weight has its class's own method


class SavingRefused(Addition):
    """The ``save_pretrained`` of a model that has a ``QuantisedLayer``."""

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "save_pretrained cannot keep the trained entries of quantised layers, because from_pretrained would leave "
            "them out. Save fp.delta(model), and load it into the same quantised base."
        )


def refuse_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and any(map(quantised_layer_of, module.modules())):
            vars(module)["save_pretrained"] = SavingRefused(module)
