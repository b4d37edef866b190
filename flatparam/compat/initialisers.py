"""The weight initialisations that dataset-distillation's ``--init`` option names."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import init


def make_initialiser(kind: str, scale: float) -> Callable[[nn.Module], None]:
    """Return a function for ``Module.apply``. Like the original, it recognises layers by their class name."""
    weight_inits: dict[str, Callable[[Tensor], Tensor] | None] = {
        "normal": partial(init.normal_, std=scale),
        "xavier": partial(init.xavier_normal_, gain=scale),
        "xavier_unif": partial(init.xavier_uniform_, gain=scale),
        "kaiming": partial(init.kaiming_normal_, a=scale),
        "kaiming_out": partial(init.kaiming_normal_, a=scale, mode="fan_out"),
        "orthogonal": partial(init.orthogonal_, gain=scale),
        "default": None,  # the layer's own reset_parameters()
    }
    if kind not in weight_inits:
        raise ValueError(
            f"state.init must be one of {list(weight_inits)}, got {kind!r}. Load other weights as a state_dict."
        )
    init_weight = weight_inits[kind]

    def initialise(layer: nn.Module) -> None:
        class_name = type(layer).__name__
        is_linear_or_conv = class_name == "Linear" or class_name.startswith("Conv")
        if not (is_linear_or_conv or "Norm" in class_name):
            return
        if (bias := getattr(layer, "bias", None)) is not None:
            init.zeros_(bias)
        if (weight := getattr(layer, "weight", None)) is None:
            return
        if not is_linear_or_conv:
            init.ones_(weight)
        elif init_weight is None:
            layer.reset_parameters()  # type: ignore[operator]
        else:
            init_weight(weight)

    return initialise
