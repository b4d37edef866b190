"""5-way MAML on Omniglot with the BatchNorm Conv4 (Finn, Abbeel and Levine, 2017).

Every fourth alphabet is held out for testing. Runs alone or under torchrun.
"""

import random

import common
import omniglot
import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp

WAYS, RATE = 5, 0.4


def conv4():
    def block(channels):
        # As in the paper, statistics always come from the batch at hand.
        return nn.Conv2d(channels, 64, 3, 2, 1), nn.BatchNorm2d(64, track_running_stats=False), nn.ReLU()

    return nn.Sequential(
        *block(1), *block(64), *block(64), *block(64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, WAYS)
    )


def draw_task(characters, shots, device):
    """A support batch and a query batch, each of ``shots`` drawings per class."""
    chosen = random.sample(characters, WAYS)
    images = torch.stack([drawings[torch.randperm(len(drawings))[: 2 * shots]] for drawings in chosen], 1).to(device)
    labels = torch.arange(WAYS, device=device).repeat(shots)
    return [(half.flatten(0, 1), labels) for half in images.chunk(2)]


def split(alphabets, shots):
    held_out = sorted(alphabets)[::4]
    train = [
        c.rot90(turns, (2, 3))
        for name in alphabets
        if name not in held_out
        for c in alphabets[name]
        for turns in range(4)
    ]
    test = [character for name in held_out for character in alphabets[name]]
    if min(len(train), len(test)) < WAYS or min(map(len, train + test)) < 2 * shots:
        raise SystemExit(f"--data needs two alphabets of {WAYS} characters or more, with {2 * shots} drawings of each.")
    return train, test, held_out


def main(argv=None):
    parser = common.options(__doc__, "omniglot_maml", iterations=1000)
    parser.add_argument("--data", nargs="+", required=True, help=omniglot.DATA_HELP)
    parser.add_argument("--shots", type=common.positive, default=1)
    parser.add_argument("--tasks", type=common.positive, default=8, help="per iteration, over all ranks")
    parser.add_argument("--test-tasks", type=common.positive, default=600)
    args = parser.parse_args(argv)
    train, test, held_out = split(omniglot.load(args.data), args.shots)
    with common.launched() as ranks:
        torch.manual_seed(args.seed)
        random.seed(args.seed)
        net = fp.flatten(conv4()).to(ranks.device)
        wrapped, optimizer = ranks.wrap(net), torch.optim.Adam(net.parameters(), 0.003, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)

        def loss(weights, batch, model=net):
            return F.cross_entropy(fp.call(model, weights, batch[0]), batch[1])

        def adapt(support, steps):
            return fp.unroll(loss, net.flat_param, [support] * steps, fp.sgd(RATE)).vector

        losses = []
        for _ in ranks.progress(0, args.iterations):
            tasks = [draw_task(train, args.shots, ranks.device) for _ in range(args.tasks)][ranks.share(args.tasks)]
            # The inner steps run on the bare model, and the outer loss goes through DDP.
            outer = sum(loss(adapt(support, 1), query, wrapped) for support, query in tasks) / len(tasks)
            optimizer.zero_grad()
            outer.backward()
            optimizer.step()
            schedule.step()
            losses.append(outer.item())
    if not ranks.first:
        return

    with torch.no_grad():
        tasks = [draw_task(test, args.shots, ranks.device) for _ in range(args.test_tasks)]
        scores = torch.stack([(fp.call(net, adapt(s, 3), x).argmax(1) == y).float().mean() for s, (x, y) in tasks])
    with common.figure(args.out / "omniglot.png") as drawing:
        axes = drawing.subplots()
        axes.plot(losses, linewidth=0.6)
        axes.set(xlabel="iteration", ylabel="query loss after one step", ylim=0)
    margin = 1.96 * scores.std(correction=0) / len(scores) ** 0.5
    print(f"{len(test)} test characters from {', '.join(held_out)}; 95% interval ±{margin:.1%}")
    print(f"test accuracy: {scores.mean():.1%}")


if __name__ == "__main__":
    main()
