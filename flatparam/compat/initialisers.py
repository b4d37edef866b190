"""The initialisations that dataset-distillation's ``--init`` option names."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.nn import init


def initialiser(kind: str, scale: float) -> Callable[[nn.Module], None]:
    """A function for ``Module.apply``. It goes by class name, as the original does."""
    draws: dict[str, Any] = {
        "normal": partial(init.normal_, std=scale),
        "xavier": partial(init.xavier_normal_, gain=scale),
        "xavier_unif": partial(init.xavier_uniform_, gain=scale),
        "kaiming": partial(init.kaiming_normal_, a=scale),
        "kaiming_out": partial(init.kaiming_normal_, a=scale, mode="fan_out"),
        "orthogonal": partial(init.orthogonal_, gain=scale),
        "default": None,
    }
    if kind not in draws:
        raise ValueError(f"state.init must be one of {list(draws)}, got {kind!r}. Load other weights as a state_dict.")

    def initialise(layer: Any) -> None:
        name = type(layer).__name__
        multiplies = name == "Linear" or name.startswith("Conv")
        if (multiplies or "Norm" in name) and getattr(layer, "bias", None) is not None:
            init.zeros_(layer.bias)
        if getattr(layer, "weight", None) is None:
            return
        if multiplies:
            draws[kind](layer.weight) if draws[kind] else layer.reset_parameters()
        elif "Norm" in name:
            init.ones_(layer.weight)

    return initialise
