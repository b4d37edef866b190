"""Has Inductor write an H100's code for compiled loops, with no card. The code is not built or run.

Each loop is traced on the simulated device, and its graphs are then relabelled for CUDA. This needs a CUDA build of
torch. It is a process of its own, because torch caches the card's properties.
"""

import copy
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._inductor.compile_fx
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule

import flatparam as fp
from flatparam._torch.compiler import compile_with_inductor
from flatparam._unroll.graphed import inductor
from tests.device.chosen import DEVICE
from tests.device.test_models import ours

H100 = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)


class Written(BaseException):
    """Carries the code out of Inductor, before that builds it."""


def stop_at_code(lowering):
    raise Written(lowering.codegen()[0].value)


@contextmanager
def pretended_card():
    card = {"get_device_properties": lambda *_: H100, "current_device": lambda: 0}
    replacements = [
        (torch.cuda, card | {"get_device_capability": lambda *_: (9, 0), "_lazy_init": lambda: None}),
        (torch.cuda, {"_exchange_device": lambda _: 0, "_maybe_exchange_device": lambda _: 0}),
        (CudaInterface, card | {"get_compute_capability": lambda *_: 90, "is_available": lambda: True}),
        (CudaInterface.Worker, card),
        (torch.utils._triton, {"has_triton": lambda: True, "triton_hash_with_backend": lambda: "0"}),
        (torch._inductor.scheduler, {"has_triton": lambda: True}),
        (joint_graph, {"lazy_init": lambda *_: None}),  # its patterns are traced from real tensors
        (GraphLowering, {"compile_to_module": stop_at_code}),
    ]
    with ExitStack() as stack:
        for owner, attributes in replacements:
            stack.enter_context(patch.multiple(owner, **attributes))
        # Padding and constant folding would run kernels, and the caches would ask the driver.
        options = {"shape_padding": False, "joint_graph_constant_folding": False, "force_disable_caches": True}
        stack.enter_context(torch._inductor.config.patch(options | {"compile_threads": 1}))
        yield


def as_cuda(value):
    return torch.device("cuda", 0) if isinstance(value, torch.device) and value.type == DEVICE.type else value


def code_for_cuda(module, arguments):
    module = GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.nodes:
        node.kwargs = {key: as_cuda(value) for key, value in node.kwargs.items()}
    with pretended_card(), torch.no_grad():
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=as_cuda(x.device)) for x in arguments
            ]
        try:
            compile_with_inductor(module, fakes)
        except Written as written:
            return written.args[0]
    raise AssertionError("Inductor has written no code")


def check(name, cuda_graph):
    graphs = []
    inductor.compile_with_inductor = lambda module, arguments: graphs.append((module, arguments)) or module
    rule = fp.adam(1e-3, eps_root=1e-6) if cuda_graph else fp.sgd(0.1)  # Adam's count starts on the host
    ours(name, rule=rule, mode="recompute", compile=True, cuda_graph=cuda_graph)
    assert len(graphs) == 2  # a step and its VJP
    for graph in graphs:
        code = code_for_cuda(*graph)
        assert "@triton.jit" in code
        on_host = [word for word in ("cpp_fused", "empty_strided_cpu(", ".item()") if word in code]
        assert not (cuda_graph and on_host), f"a replay would skip {on_host}"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for cuda_graph in False, True:
            check(name, cuda_graph)
