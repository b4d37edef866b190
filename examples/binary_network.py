"""An MLP whose weights are +1 or -1 in the forward pass and real in the backward pass, kept near orthogonal."""

import common
import mnist
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import flatparam as fp

BINARY = "1.weight", "4.weight", "7.weight"


def binarise(weight):
    return torch.where(weight >= 0, 1.0, -1.0)  # sign() would give 0 at 0


def penalty(net):
    """How far the binary rows are from orthogonal, with the gradient of the real rows' products."""
    total = 0
    for real in map(net.get_parameter, BINARY):
        binary = binarise(real)
        gram = binary @ binary.T
        found = fp.straight_through(gram, real @ real.T) / gram.diag()
        total = total + (found - torch.eye(len(found))).square().mean()
    return total


def main(argv=None):
    parser = common.options(__doc__, "binary_network", iterations=1500)
    parser.add_argument("--data", help=mnist.DATA_HELP)
    parser.add_argument("--penalty", type=float, default=1.0, help="the weight of the orthogonality penalty")
    parser.add_argument("--compile", action="store_true", help="train through torch.compile")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    train, _, test = mnist.load(args.data)

    def layer(inputs, outputs):
        return nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs)

    net = nn.Sequential(nn.Flatten(), *layer(784, 256), nn.ReLU(), *layer(256, 256), nn.ReLU(), *layer(256, 10))
    fp.substitute(net, *BINARY, forward=binarise, backward=lambda weight: weight)
    run = torch.compile(net, fullgraph=True) if args.compile else net
    optimizer = torch.optim.Adam(net.parameters(), 0.003, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
    history = []
    for _ in trange(args.iterations):
        batch = train.sample(64)
        loss, overlap = F.cross_entropy(run(batch.images), batch.labels), penalty(net)
        optimizer.zero_grad()
        (loss + args.penalty * overlap).backward()
        optimizer.step()
        schedule.step()
        history.append((loss.item(), overlap.item()))

    with common.figure(args.out / "binary_network.png") as drawing:
        for axes, values, label in zip(
            drawing.subplots(1, 2), zip(*history, strict=True), ("loss", "penalty"), strict=True
        ):
            axes.semilogy(values, linewidth=0.6)
            axes.set(xlabel="iteration", ylabel=label)
    print(f"orthogonality penalty: {history[-1][1]:.4f}")
    print(f"test accuracy: {test.accuracy(net.eval()):.1%}")


if __name__ == "__main__":
    main()
