"""MAML on sinusoids (Finn, Abbeel and Levine, 2017): learn weights that fit a new sine wave from ten points.

All tasks of a batch adapt at once under torch.vmap. Runs alone or under torchrun.
"""

import common
import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp

SHOTS, RATE = 10, 0.01


def draw_tasks(count, points, device):
    amplitude, phase = 0.1 + 4.9 * torch.rand(count, 1, 1), torch.pi * torch.rand(count, 1, 1)
    x = 10 * torch.rand(count, points, 1) - 5
    return x.to(device), (amplitude * torch.sin(x + phase)).to(device)


class MAML(nn.Module):
    """The whole meta-loss is ``forward``, so that DDP can wrap it."""

    def __init__(self):
        super().__init__()
        self.net = fp.flatten(
            nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
        )

    def loss(self, weights, batch):
        return F.mse_loss(fp.call(self.net, weights, batch[0]), batch[1])

    def adapt(self, x, y, steps):
        return fp.unroll(self.loss, self.net.flat_param, [(x[:SHOTS], y[:SHOTS])] * steps, fp.sgd(RATE)).vector

    def forward(self, xs, ys, steps=1):
        def task_loss(x, y):
            return self.loss(self.adapt(x, y, steps), (x[SHOTS:], y[SHOTS:]))

        return torch.vmap(task_loss)(xs, ys).mean()


def plot(path, model, x, y, errors):
    with common.figure(path) as drawing:
        left, right = drawing.subplots(1, 2)
        order = x[:, 0].argsort()
        left.plot(x[order].cpu(), y[order].cpu(), "k:", label="the task")
        left.plot(x[:SHOTS].cpu(), y[:SHOTS].cpu(), "k^", label="its ten points")
        for steps in (0, 1, 10):
            left.plot(
                x[order].cpu(), fp.call(model.net, model.adapt(x, y, steps), x[order]).cpu(), label=f"step {steps}"
            )
        left.legend(fontsize="small")
        right.plot(errors, "o-")
        right.set(xlabel="inner steps", ylabel="mean squared error on new tasks", ylim=0)


def main(argv=None):
    parser = common.options(__doc__, "sinusoid_maml", iterations=10000)
    parser.add_argument("--tasks", type=common.positive, default=24, help="per iteration, over all ranks")
    args = parser.parse_args(argv)
    with common.launched() as ranks:
        torch.manual_seed(args.seed)
        model = MAML().to(ranks.device)
        wrapped, optimizer = ranks.wrap(model), torch.optim.Adam(model.parameters(), 0.01, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
        for _ in ranks.progress(0, args.iterations):
            tasks = draw_tasks(args.tasks, 3 * SHOTS, ranks.device)
            optimizer.zero_grad()
            wrapped(*(tensor[ranks.share(args.tasks)] for tensor in tasks)).backward()
            optimizer.step()
            schedule.step()
    if ranks.first:
        with torch.no_grad():
            xs, ys = draw_tasks(1000, SHOTS + 100, ranks.device)
            errors = [model(xs, ys, steps).item() for steps in range(11)]
            plot(args.out / "sinusoid.png", model, xs[0], ys[0], errors)
        print(f"test error: {errors[1]:.3f} after one step, {errors[10]:.3f} after ten")


if __name__ == "__main__":
    main()
