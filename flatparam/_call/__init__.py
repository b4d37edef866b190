"""Running a module with given tensors, now and again in the backward pass.

A ``Call`` holds the tensors of one run (``call.py``), and runs the module with them through
``torch.func.functional_call`` (``slots.py``). The rest adds what that function lacks:

- Checkpoints and custom backwards run after it has returned, and must get the same weights again: ``call.py``,
  ``reachable.py`` and ``switches.py``.
- It updates the module's buffers, where ``fp.call`` must leave them alone: ``buffers.py``.
- A layer may keep a tensor that it computed from one call's weights, and use it in the next: ``caches.py``
  and ``cache_probe.py``.
- What cannot be made exact must raise: ``custom_functions.py``, ``lost_graphs.py`` and ``ddp.py``.

``step_context.py`` has what a call must know when it runs inside ``unroll``, and what ``second_order.py`` tells the
loop about it.
"""
