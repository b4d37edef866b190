"""One inner loop on several gloo ranks of one thread each, against one process."""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import flatparam as fp

from .measure import Row, in_new_process, peak_resident_megabytes

# Width, batch and steps. The weights fill the memory in the first, and the batch fills the time in the others.
CASES = {"weights": (1500, 6, 24), "6,144": (256, 6144, 10), "24,576": (256, 24576, 4)}
SNAPSHOTS = 10


def measure(case, count, rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if count > 1:
        dist.init_process_group("gloo", Path(store).as_uri(), world_size=count, rank=rank)

    def prepared(width, batch, steps):
        net = fp.flatten(nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())]))
        x, scale = torch.randn(batch, width)[rank::count], torch.ones(1, requires_grad=True)

        def run():
            options = {"mode": "recompute", "snapshots": SNAPSHOTS, "group": dist.group.WORLD}
            vector = fp.unroll(loss, net.flat_param.detach(), [x] * steps, fp.adam(eps_root=1e-8), **options).vector
            return torch.autograd.grad(loss(vector, x, 1), scale)[0]

        def loss(w, x, target=scale):
            return (fp.call(net, w, x) - target / 2).square().mean()

        return run, net.flat_param.nbytes

    prepared(8, 6, 2)[0]()  # for the imports
    (run, size), found = prepared(*CASES[case]), []
    start = time.perf_counter()
    megabytes = peak_resident_megabytes(lambda: found.append(run().item()))
    result = {"seconds": time.perf_counter() - start, "megabytes": megabytes, "gradient": found[0]}
    result["vectors"] = megabytes * 1e6 / size
    if count > 1:
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo's threads abort the process if they free a tensor while Python exits
    return result


def run(case, count):
    """The worst rank's figures, and the mean gradient."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as pool:
        outputs = pool.map(lambda rank: in_new_process(__name__, case, count, rank, f"{folder}/store"), range(count))
        ranks = [json.loads(output.splitlines()[-1]) for output in outputs]
    worst = {key: max(rank[key] for rank in ranks) for key in ranks[0]}
    return worst | {"gradient": sum(rank["gradient"] for rank in ranks) / count}


def rows():
    alone = run("weights", 1)
    for count in (2, 3):
        result, case = run("weights", count), f"9M weights, Adam, {SNAPSHOTS} snapshots: each of {count} ranks"
        assert abs(result["gradient"] / alone["gradient"] - 1) < 1e-2
        detail = f"{result['megabytes']:,.0f} vs {alone['megabytes']:,.0f} MB"
        yield Row(case, "one process", [result["megabytes"] / alone["megabytes"]], "the memory", detail)
        with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="1000000"):  # so that malloc keeps nothing back
            result, formula = run("weights", count), (3 * SNAPSHOTS + 9) / count + 5
        detail = f"{result['vectors']:.1f} vs {formula:.1f} vectors"
        yield Row(case, "the formula", [result["vectors"] / formula], "the memory", detail)
    for case in ("6,144", "24,576"):
        pairs = [(run(case, 1)["seconds"], run(case, 2)["seconds"]) for _ in range(5)]
        pairs.sort(key=lambda pair: pair[0] / pair[1])
        ratios, detail = [one / two for one, two in pairs], f"{pairs[2][1]:.1f} vs {pairs[2][0]:.1f} s"
        yield Row(f"A batch of {case}: two ranks", "one process", ratios, "the speed", detail)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])))
