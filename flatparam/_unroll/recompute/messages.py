"""What the user is told when a step or a checkpointed block gives another result the second time."""

from collections.abc import Collection


def step_differs(step: int, nondeterministic: Collection[str]) -> str:
    """``nondeterministic`` names the operations of the step for which torch had no deterministic kernel."""
    return (
        f"mode='recompute' ran step {step} again and got another result, so the gradient would be wrong. "
        + _about_kernels(nondeterministic, "use mode='full'")
        + "loss_fn and the rule must give the same values until backward() is done: they must not draw from an "
        "iterator or a generator of their own, an extension's kernels must be deterministic, and nothing that they "
        "use (a loop variable, a buffer, a tensor or its requires_grad, a setting such as TF32) may change. Pass such "
        "things in batches, or use mode='full'."
    )


def block_differs(nondeterministic: Collection[str]) -> str:
    return (
        "a checkpointed block gave another result when it ran again, so the gradient would be wrong. "
        + _about_kernels(nondeterministic, "move it out of the checkpoint")
        + "Nothing that it uses (a loop variable, a list, a generator, spectral norm's buffers) may change until "
        "backward() is done, and an extension's kernels must be deterministic. Pass such things as its arguments, or "
        "take the checkpoint away."
    )


def _about_kernels(operations: Collection[str], way_out: str) -> str:
    if not operations:
        return ""
    return (
        f"torch has no deterministic kernel on this device for {', '.join(sorted(operations))}, which is the likely "
        f"cause. Replace that operation, run it on the CPU, compute in float64, or {way_out}. If it is not the cause: "
    )
