"""Running a module with given weights, now and again in the backward pass.

``Call`` holds the tensors of one run, and runs the module with them through ``torch.func.functional_call``. The other
files add what that function lacks:

- ``scope``: checkpoints and custom backwards run after it has returned, and must get the same weights again.
- ``buffers``: it updates the module's buffers, where ``fp.call`` must leave them alone.
- ``caches``: a layer may keep a tensor that it computed from one call's weights, and use it in the next.
- ``lock``: two threads would swap their weights into the module at once.
- ``custom_backward``, ``read_guard``, ``ddp_check`` and ``errors``: errors for what cannot be made exact.

Backward rules are call hooks (``hooks``). A ``CallWithRules`` applies them, on ordinary and flat models alike, and
``forward_override`` starts one when an ordinary module runs. ``switches`` hides later changes from a checkpoint.
"""
