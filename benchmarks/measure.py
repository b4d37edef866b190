"""Timing and memory, as ratios between contenders in one run."""

import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Row:
    case: str
    against: str
    ratios: list[float]
    meaning: str
    detail: str = ""

    HEADER = "| Case | Against | Median | Quartiles | Absolute |\n|---|---|---|---|---|"

    def __str__(self):
        median = statistics.median(self.ratios)
        spread = "one run"
        if len(self.ratios) > 1:
            low, _, high = statistics.quantiles(self.ratios, method="inclusive")
            spread = f"{low:.3g} to {high:.3g}"
        return f"| {self.case} | {self.against} | {median:.3g}x {self.meaning} | {spread} | {self.detail} |"


class Race:
    """Times the contenders in turn, round after round, so that a slow spell on the machine hits them all."""

    def __init__(self, case, contenders, rounds=41, seconds=0.04, calls=None, warmups=2):
        self.case = case
        counts = {}
        for name, run in contenders.items():
            for _ in range(warmups):
                run()
            counts[name] = calls or max(1, round(seconds / _time(run, 1)))
        self.times = {name: [] for name in contenders}
        for turn in range(rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                self.times[name].append(_time(contenders[name], counts[name]))

    def faster(self, ours, theirs):
        return self._row(ours, theirs, self._ratios(theirs, ours), "the speed")

    def cost(self, ours, theirs):
        return self._row(ours, theirs, self._ratios(ours, theirs), "the time")

    def _ratios(self, above, below):
        return [a / b for a, b in zip(self.times[above], self.times[below], strict=True)]

    def _row(self, ours, theirs, ratios, meaning):
        detail = " vs ".join(f"{1000 * statistics.median(self.times[name]):,.2f}" for name in (ours, theirs)) + " ms"
        return Row(f"{self.case}: {ours}", theirs, ratios, meaning, detail)


def _time(run, calls):
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def training_step(model, optimizer, loss):
    def step():
        optimizer.zero_grad()
        value = loss(model)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def peak_tensor_bytes(run):
    """The most memory that tensors made during ``run`` hold at once, from the profiler's allocation events."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def peak_resident_megabytes(run):
    """How far ``run`` raises the process's resident memory, allocator waste included. Linux only."""

    def status(field):
        line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
        return int(line.split()[1]) * 1024 / 1e6

    before = status("VmRSS")
    run()
    return status("VmHWM") - before


def in_new_process(*arguments, env=None):
    """The output of ``python -m`` with these arguments."""
    command = [sys.executable, "-m", *map(str, arguments)]
    root = Path(__file__).parents[1]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=root, env=env).stdout
