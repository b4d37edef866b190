"""Dataset Distillation (Wang, Zhu, Torralba and Efros, 2018).

Learns ten images and their step sizes, so that a few gradient steps on them train a LeNet.
`real_loss` holds the whole algorithm. The rest is the outer loop, evaluation and checkpoints.
Runs alone or under torchrun.
"""

import math
from functools import partial

import common
import mnist
import torch
import torch.nn.functional as F
from smoothing import smoothed
from torch import nn

import flatparam as fp

EVALUATE_EVERY = 50


def real_loss(net, start, synthetic, rates, real, smoothing):
    """Train from the weights ``start`` on the ``synthetic`` images, and return the loss on the ``real`` ones.

    Its gradient reaches the synthetic images and the rates.
    """

    def loss(weights, batch):
        return F.cross_entropy(fp.call(net, weights, batch.images), batch.labels)

    with smoothed(net, smoothing):  # it has no effect on the tanh net
        rules = [fp.sgd(rate) for rate in rates]
        trained = fp.unroll(loss, start, [synthetic] * len(rates), rules, cuda_graph=True).vector
    return loss(trained, real)


def lenet(kind, pool_first=False):
    """Max pooling and ReLU give the same function in either order. With the pooling first, smoothing works better."""
    activation, pool = (nn.Tanh, nn.AvgPool2d) if kind == "tanh" else (nn.ReLU, nn.MaxPool2d)
    first, second = ((pool(2), activation()) if pool_first else (activation(), pool(2)) for _ in range(2))
    features = nn.Conv2d(1, 6, 5, padding=2), *first, nn.Conv2d(6, 16, 5), *second
    head = nn.Linear(400, 120), activation(), nn.Linear(120, 84), activation(), nn.Linear(84, 10)
    return nn.Sequential(*features, nn.Flatten(), *head)


class Distilled(nn.Module):
    """The images and step sizes. They are parameters of the module that DDP wraps, so they stay in sync."""

    def __init__(self, args):
        super().__init__()
        self.kind, self.smoothing = args.net, args.smoothing
        self.net = fp.flatten(lenet(args.net, pool_first=args.net == "relu")).requires_grad_(False)
        self.images = nn.Parameter(0.3 * torch.randn(10 * args.images_per_class, 1, 28, 28))
        self.log_rates = nn.Parameter(torch.full((args.steps,), math.log(0.1)))
        self.labels = nn.Buffer(torch.arange(10).repeat_interleave(args.images_per_class))

    def forward(self, start, real):
        synthetic = mnist.Part(self.images, self.labels)
        return real_loss(self.net, start, synthetic, self.log_rates.exp(), real, self.smoothing)

    def accuracy(self, part, starts, batch=None, rate=None):
        """The mean accuracy after training on the learned images and rates, or on ``batch`` at ``rate``."""
        rates = self.log_rates.exp().tolist() if rate is None else [rate] * len(self.log_rates)
        batch = batch or mnist.Part(self.images.detach(), self.labels)
        return sum(part.accuracy(plain_training(self.kind, start, batch, rates)) for start in starts) / len(starts)


def plain_training(kind, start, batch, rates):
    """A LeNet trained in plain torch, so that no reported accuracy depends on flatparam or on the smoothing."""
    model = lenet(kind).to(start.device)
    nn.utils.vector_to_parameters(start.clone(), model.parameters())
    for rate in rates:
        model.zero_grad()
        F.cross_entropy(model(batch.images), batch.labels).backward()
        torch.optim.SGD(model.parameters(), rate).step()
    return model


def initial_weights(net, generator):
    tensors = [torch.zeros(shape) for shape in net.layout.shapes.values()]
    for tensor in tensors:
        if tensor.dim() > 1:
            nn.init.xavier_normal_(tensor, generator=generator)
    return net.layout.pack(tensors).to(net.flat_param.device)


def parse(argv):
    parser = common.options(__doc__, "distill", iterations=1500)
    parser.add_argument("--data", help=mnist.DATA_HELP)
    parser.add_argument("--net", choices=["tanh", "relu"], default="tanh", help="relu is the paper's LeNet")
    parser.add_argument("--init", choices=["fixed", "random"], default="fixed", help="the LeNet's initial weights")
    parser.add_argument("--images-per-class", type=common.positive, default=1)
    parser.add_argument("--steps", type=common.positive, default=3, help="gradient steps on the learned images")
    parser.add_argument("--batch", type=common.positive, default=128, help="real images per iteration, over all ranks")
    parser.add_argument("--lr", type=float, default=0.03, help="Adam's rate for the images")
    parser.add_argument("--smoothing", type=float, default=0.15, help="see smoothing.py; 0 is the exact meta-gradient")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in --out")
    return parser.parse_args(argv)


def restore(args, device):
    path = args.out / "checkpoint.pt"
    if not path.exists():
        raise SystemExit(f"--resume: there is no {path}. Give the --out of the earlier run.")
    saved = torch.load(path, map_location=device)
    for name, value in common.settings(args).items():
        if saved["settings"].get(name, value) != value:
            raise SystemExit(
                f"--resume: that run had --{name.replace('_', '-')} {saved['settings'][name]}, not {value}."
            )
    return saved


def distill(model, args, ranks, train, validate, fixed_start):
    """Leaves ``model`` at its best iterate, and returns the validation curve."""
    groups = [{"params": model.images}, {"params": model.log_rates, "lr": 0.02}]
    optimizer = torch.optim.Adam(groups, args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    curve, best = {}, None
    if args.resume:
        saved = restore(args, ranks.device)
        curve, best = saved["curve"], saved["best"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    wrapped, progress = ranks.wrap(model), ranks.progress(max(curve, default=0), args.iterations)
    for iteration in progress:
        # Seeded by the iteration, so a resumed run draws what an unbroken one would.
        generator = torch.Generator().manual_seed(hash((args.seed, iteration)) % 2**32)
        start = fixed_start if args.init == "fixed" else initial_weights(model.net, generator)
        optimizer.zero_grad()
        wrapped(start, train.sample(args.batch, generator).take(ranks.share(args.batch))).backward()
        optimizer.step()
        schedule.step()

        done = iteration + 1
        if ranks.first and (done % EVALUATE_EVERY == 0 or done == args.iterations):
            curve[done] = validate()
            progress.set_postfix_str(f"validation {curve[done]:.1%}", refresh=False)
            if curve[done] == max(curve.values()):
                best = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            state = {name: part.state_dict() for name, part in parts.items()}
            state |= {"settings": common.settings(args), "curve": curve, "best": best}
            common.save(state, args.out / "checkpoint.pt")
    if ranks.first:
        model.load_state_dict(best)
    return curve


def main(argv=None):
    args = parse(argv)
    with common.launched() as ranks:
        torch.manual_seed(args.seed)
        args.out.mkdir(parents=True, exist_ok=True)
        train, validation, test = (part.to(ranks.device) for part in mnist.load(args.data))
        model = Distilled(args).to(ranks.device)
        starts = [initial_weights(model.net, torch.default_generator) for _ in range(25)]
        chosen_on, tested_on = (starts[:1], starts[:1]) if args.init == "fixed" else (starts[:5], starts[5:])
        real = train.per_class(args.images_per_class)
        curve = distill(model, args, ranks, train, partial(model.accuracy, validation, chosen_on), starts[0])
    if not ranks.first:
        return

    result = {"images": model.images.detach(), "labels": model.labels, "rates": model.log_rates.detach().exp()}
    if args.init == "fixed":
        result["initial_weights"] = starts[0]
    torch.save({name: tensor.cpu() for name, tensor in result.items()}, args.out / "distilled.pt")
    common.plot_distillation(args.out / "distilled.png", model.images, curve)
    rate = max(torch.logspace(-2.5, 0.5, 13).tolist(), key=partial(model.accuracy, validation, chosen_on, real))
    print(f"{len(real.labels)} real images, at step size {rate:.2g}: {model.accuracy(test, tested_on, real, rate):.1%}")
    print(f"test accuracy: {model.accuracy(test, tested_on):.1%}")


if __name__ == "__main__":
    main()
