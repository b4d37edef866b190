"""Dataset distillation by matching training trajectories (Cazenavette et al., 2022).

Learns images on which many small steps move a network as far, and the same way, as real data moved an expert.
The steps run with mode="recompute", so memory hardly grows with --steps.
"""

import math
from functools import partial

import common
import mnist
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import flatparam as fp

SNAPSHOTS, SNAPSHOT_STEPS, HORIZON = 6, 20, 3


def convnet():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(outputs, outputs), nn.ReLU()

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def fresh_weights():
    return fp.flatten(convnet()).flat_param.detach()


def loss(net, weights, batch):
    return F.cross_entropy(fp.call(net, weights, batch[0]), batch[1])


@torch.no_grad()
def expert_trajectory(net, train):
    snapshots = [fresh_weights()]
    for _ in range(SNAPSHOTS - 1):
        batches = (train.sample(128) for _ in range(SNAPSHOT_STEPS))
        snapshots.append(fp.unroll(partial(loss, net), snapshots[-1], batches, fp.sgd(0.02)).vector)
    return snapshots


@torch.no_grad()
def accuracy(net, batch, part, starts, steps, rate):
    trained = [fp.unroll(partial(loss, net), start, [batch] * steps, fp.sgd(rate)).vector for start in starts]
    return sum(part.accuracy(partial(fp.call, net, weights)) for weights in trained) / len(starts)


def main(argv=None):
    parser = common.options(__doc__, "trajectory_matching", iterations=400)
    parser.add_argument("--data", help=mnist.DATA_HELP)
    parser.add_argument("--images-per-class", type=common.positive, default=1)
    parser.add_argument("--steps", type=common.positive, default=20, help="the student's steps per match")
    parser.add_argument("--experts", type=common.positive, default=10)
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    train, validation, test = mnist.load(args.data)
    net = fp.flatten(convnet())
    experts = [expert_trajectory(net, train) for _ in trange(args.experts, desc="experts")]

    real = train.per_class(args.images_per_class)
    images, log_rate = real.images.clone().requires_grad_(), torch.tensor(math.log(0.02), requires_grad=True)
    optimizer = torch.optim.Adam([{"params": images}, {"params": log_rate, "lr": 0.01}], 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
    distances = []
    for iteration in trange(args.iterations, desc="matching", mininterval=1):
        expert, first = experts[iteration % len(experts)], torch.randint(SNAPSHOTS - HORIZON, ()).item()
        start, target = expert[first], expert[first + HORIZON]
        batches, rule = [(images, real.labels)] * args.steps, fp.sgd(log_rate.exp())
        student = fp.unroll(partial(loss, net), start, batches, rule, mode="recompute").vector
        distance = (student - target).square().sum() / (start - target).square().sum()
        optimizer.zero_grad()
        distance.backward()
        optimizer.step()
        schedule.step()
        distances.append(distance.item())

    with common.figure(args.out / "trajectory_matching.png", (9, 3.2 + 0.9 * args.images_per_class)) as drawing:
        top, bottom = drawing.subplots(2, height_ratios=[0.9 * args.images_per_class, 2.4])
        common.draw_digits(top, images)
        bottom.plot(distances, linewidth=0.6)
        bottom.set(xlabel="iteration", ylabel="relative distance to the expert")
    torch.save({"images": images.detach(), "labels": real.labels}, args.out / "distilled.pt")
    # Each set gets its own best rate, and is then tested on networks that neither has seen.
    starts, steps = [fresh_weights() for _ in range(6)], 5 * args.steps
    for label, batch in ((f"{len(images)} real images", real), ("test accuracy", (images.detach(), real.labels))):
        rate = max((0.003, 0.01, 0.03, 0.1), key=partial(accuracy, net, batch, validation, starts[:1], steps))
        print(f"{label}: {accuracy(net, batch, test, starts[1:], steps, rate):.1%}")


if __name__ == "__main__":
    main()
