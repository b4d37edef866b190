"""Train a subnetwork that changes as training goes on.

At intervals, the entries with the largest gradient are selected. The others do not move and cost no optimizer state.
"""

import common
import mnist
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import flatparam as fp


def backward(net, batch):
    net.zero_grad()
    F.cross_entropy(net(batch.images), batch.labels).backward()


def strongest(net, batch, share):
    backward(net, batch)
    size = net.flat_param.grad.abs()
    return size >= size.topk(max(1, round(share * len(size)))).values[-1]


def main(argv=None):
    parser = common.options(__doc__, "subnetwork", iterations=1000)
    parser.add_argument("--data", help=mnist.DATA_HELP)
    parser.add_argument("--percent", type=int, choices=range(1, 101), default=2, metavar="1..100", help="share trained")
    parser.add_argument("--interval", type=common.positive, default=100, help="iterations between selections")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    train, validation, test = mnist.load(args.data)
    net = fp.flatten(nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)))
    start, ever, curve = net.flat_param.detach().clone(), ~net.mask("*"), {}
    optimizer = fp.MaskedOptimizer(net, torch.optim.AdamW, ["*"], lr=0.003, weight_decay=0.1)
    for iteration in trange(args.iterations):
        if iteration % args.interval == 0:
            mask = strongest(net, train.sample(512), args.percent / 100)
            optimizer.reselect([mask])
            ever |= mask
        backward(net, train.sample(64))
        optimizer.step()
        if iteration % 20 == 0:
            curve[iteration] = 100 * validation.accuracy(net)

    with common.figure(args.out / "subnetwork.png") as drawing:
        left, right = drawing.subplots(1, 2, width_ratios=[2, 1])
        left.plot(list(curve), list(curve.values()))
        left.set(xlabel="iteration", ylabel="validation accuracy (%)")
        right.imshow(net.layout.unpack(ever)["1.weight"].sum(0).view(28, 28).numpy())
        right.set(title="Weights ever trained, by pixel", xticks=[], yticks=[])
    moved = net.flat_param != start
    print(f"{ever.float().mean():.1%} of the entries were ever selected; {(moved & ~ever).sum()} others moved")
    print(f"test accuracy: {test.accuracy(net):.1%}")


if __name__ == "__main__":
    main()
