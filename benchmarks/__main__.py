import argparse
import importlib
import os
import platform
from importlib.metadata import version

import torch

from .measure import Row

SUITES = [
    "step",
    "scale",
    "workarounds",
    "partial",
    "fine_tuning",
    "maml",
    "meta_gradients",
    "recompute",
    "long_runs",
    "stored_runs",
    "carry",
    "fast_weights",
    "long_sequences",
    "compiled",
    "backward",
    "ddp",
    "group",
    "launches",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print one table of every ratio.")
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    suites = parser.parse_args().suites
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite is named {unknown.pop()!r}; choose among {', '.join(SUITES)}")

    peers = ", ".join(f"{name} {version(name)}" for name in ("torch", "higher", "torchopt", "peft", "transformers"))
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    threads = torch.get_num_threads()
    print(f"{processor}, {os.cpu_count()} cores, {threads} threads; Python {platform.python_version()}, {peers}.\n")
    print(Row.HEADER)
    for suite in suites:
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        for row in importlib.import_module(f"benchmarks.{suite}").rows():
            print(row, flush=True)


if __name__ == "__main__":
    main()
