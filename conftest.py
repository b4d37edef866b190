import gc
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

import flatparam
from tests.device import chosen
from tests.device_thread import device_thread

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("slow", settings.get_profile("quick"), max_examples=60)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=1500)
settings.load_profile("quick")
torch.set_num_threads(1)
collect_ignore = [
    "tests/sweep.py",  # it has its own make target
    "flatparam/_ops/attention/triton_kernels.py",  # importing it for doctests would need Triton
    "tests/ops/triton_program.py",
    "tests/device/simulator.py",  # importing it for doctests would install it
]
if chosen.NAME == "cpu":  # those tests compare another device with the CPU
    collect_ignore.append("tests/device")


def pytest_addoption(parser):
    parser.addoption(
        "--device-thread", action="store_true", help="run backward passes on another thread, as a GPU does"
    )
    parser.addoption("--slow", action="store_true", help="run every case, where the default takes a sample")


def pytest_configure(config):
    if config.getoption("--slow") and not config.getoption("--hypothesis-profile"):
        settings.load_profile("slow")


def pytest_collection_finish():
    # Collections go through all of torch and transformers, and took an eighth of the compiler tests' time.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or extensions report their objects as leaked


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def slow(request):
    return request.config.getoption("--slow")


@pytest.fixture(autouse=True)
def _backward_thread(request):
    with device_thread() if request.config.getoption("--device-thread") else nullcontext():
        yield


@pytest.fixture(autouse=True)
def seeded(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(fp=flatparam, torch=torch, nn=torch.nn)
