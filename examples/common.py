"""What the examples share: options, ranks under torchrun, and figures."""

import argparse
import os
import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def options(description, name, iterations):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iterations", type=positive, default=iterations, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--out", type=Path, default=Path("runs", name), help="folder for results (default: %(default)s)"
    )
    return parser


def settings(args):
    """The options that a resumed run must share with the earlier one."""
    return {name: value for name, value in vars(args).items() if name not in ("out", "resume", "data", "networks")}


def save(checkpoint, path):
    """An interruption leaves the last file whole."""
    with open(partial := path.with_suffix(".partial"), "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Ranks:
    """This process among those that torchrun started, or alone."""

    def __init__(self):
        self.rank, self.count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.first = self.rank == 0
        local = int(os.environ.get("LOCAL_RANK", 0))
        self.device = torch.device(f"cuda:{local}" if torch.cuda.is_available() else "cpu")

    @property
    def group(self):
        return dist.group.WORLD if self.count > 1 else None

    def mean(self, tensor):
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor / self.count

    def from_first(self, value):
        """The first rank's ``value``. The ranks need share no disk."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def wrap(self, module):
        return DistributedDataParallel(module) if self.count > 1 else module

    def share(self, size):
        """This rank's slice of a batch that every rank draws alike."""
        if size % self.count:
            raise SystemExit(f"a batch of {size} does not divide among {self.count} ranks. Choose one that does.")
        return slice(self.rank, None, self.count)

    def progress(self, start, stop, title=None):
        return trange(start, stop, desc=title, initial=start, total=stop, disable=not self.first, mininterval=1)


@contextmanager
def launched():
    ranks = Ranks()
    if ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    if ranks.count > 1:
        dist.init_process_group("nccl" if ranks.device.type == "cuda" else "gloo")
    try:
        yield ranks
        if ranks.count > 1:
            dist.barrier()
    finally:
        if ranks.count > 1:
            dist.destroy_process_group()
            time.sleep(0.2)  # gloo's threads abort the process if they free a tensor while Python exits


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


@contextmanager
def figure(path, size=(9, 3.5)):
    drawing = Figure(size, layout="constrained")
    yield drawing
    path.parent.mkdir(parents=True, exist_ok=True)
    drawing.savefig(path, dpi=100)
    print(f"wrote {path}")


def draw_digits(axes, images):
    """Grey or colour images sorted by class, one class to a column."""
    tiles = images.detach().cpu().unflatten(0, (10, -1))
    tiles = (tiles - tiles.mean((2, 3, 4), keepdim=True)) / tiles.std((2, 3, 4), keepdim=True)
    tiles = torch.nn.functional.pad((0.5 + tiles / 6).clamp(0, 1), (1, 1, 1, 1), value=1)
    size = tiles.shape[-1]
    axes.imshow(tiles.permute(1, 3, 0, 4, 2).flatten(2, 3).flatten(0, 1).expand(-1, -1, 3).numpy())
    axes.set(xticks=range(size // 2, 10 * size, size), xticklabels=range(10), yticks=[], frame_on=False)
    axes.tick_params(length=0)


def plot_distillation(path, images, curve):
    rows = len(images) // 10
    with figure(path, (9, 3.2 + 0.9 * rows)) as drawing:
        top, bottom = drawing.subplots(2, height_ratios=[0.9 * rows, 2.4])
        draw_digits(top, images)
        top.set_title("Distilled images")
        bottom.plot(list(curve), [100 * accuracy for accuracy in curve.values()])
        bottom.set(xlabel="iteration", ylabel="validation accuracy (%)")
        bottom.grid(alpha=0.3)
