"""Run backward passes on a thread of their own, as the autograd engine does for a GPU's tensors.

That thread inherits autocast, function and dispatch modes and saved-tensor hooks, but no ``threading.local``.
``pytest --device-thread`` runs every test that way.
"""

import threading
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from unittest import mock

import torch
from torch import overrides
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

ENGINE = torch.autograd._engine_run_backward
PATIENCE = 60  # seconds, after which a pass counts as hung


def inherited():
    """A function that sets up, in another thread, what the engine would hand over from this one."""
    modes, hooks = (
        overrides._get_current_function_mode_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(False),
    )
    modes += _get_current_dispatch_mode_stack()
    autocast = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))

    def enter(stack):
        for context in (autocast, *([torch.autograd.graph.saved_tensors_hooks(*hooks)] if hooks else []), *modes):
            stack.enter_context(context)

    return enter


def work(requests):
    def answer(future, enter, args, kwargs):
        try:
            with ExitStack() as stack:
                enter(stack)
                result = ENGINE(*args, **kwargs)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    while request := requests.get():
        answer(*request)
        del request


@contextmanager
def device_thread():
    requests = SimpleQueue()
    (worker := threading.Thread(target=work, args=[requests], daemon=True)).start()

    def backward(*args, **kwargs):
        stays = torch._C._are_functorch_transforms_active() or torch.compiler.is_compiling()
        if stays or threading.current_thread() is worker or not torch.autograd.is_multithreading_enabled():
            return ENGINE(*args, **kwargs)
        requests.put((future := Future(), inherited(), args, kwargs))
        return future.result(PATIENCE)

    try:
        with mock.patch("torch.autograd._engine_run_backward", backward):
            yield
    finally:
        requests.put(None)
