from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

import flatparam
from tests.device_thread import device_thread

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=1500)
settings.load_profile("quick")
torch.set_num_threads(1)
collect_ignore = ["tests/sweep.py"]  # it has its own make target


def pytest_addoption(parser):
    parser.addoption(
        "--device-thread", action="store_true", help="run backward passes on another thread, as a GPU does"
    )
    parser.addoption("--slow", action="store_true", help="interrupt at every line, and look longer for leaks")


@pytest.fixture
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
