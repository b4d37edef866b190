"""Score each training example by its effect on a held-out loss, with the gradient through the whole training run.

Every example has a weight of 1 in the training loss. Its score is the derivative of the held-out loss with respect to
that weight, so a negative score means that it helps. The scores are then checked by training again.

By default the examples are MNIST's images, some with a wrong label. With --model they are the passages of a text, on
which a language model is fine-tuned, and the held-out loss is that of --query.
The run is stored in --out. --resume goes on after a kill, or answers a new --query from a finished run.
Without it, the stored run is deleted.
Under torchrun, the ranks share each batch.
"""

import time
from functools import partial
from pathlib import Path

import common
import mnist
import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp

QUERY = "The finally clause of a try statement is executed whether or not an exception has occurred."
DEFAULTS = {  # for MNIST, and for a language model
    "iterations": (140, 50),
    "batch": (100, 2),
    "lr": (0.002, 5e-5),
    "eps_root": (1e-6, 1e-8),
}


class Training:
    """One run, with a fixed start and order. ``losses(vector, index)`` gives the losses of those examples."""

    def __init__(self, net, losses, held_out_loss, count, args, ranks):
        optimizer = torch.optim.Adam(net.module.parameters(), args.lr)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.iterations)
        self.rule, self.state = fp.from_optimizer(net, optimizer, scheduler, eps_root=args.eps_root)
        self.start, self.losses, self.held_out_loss = net.flat_param.detach(), losses, held_out_loss
        self.args, self.ranks, self.ones = args, ranks, torch.ones(count, device=ranks.device)
        seen = args.iterations * args.batch
        self.order = torch.cat([torch.randperm(count) for _ in range(-(-seen // count))])[:seen].view(-1, args.batch)

    def train(self, runner, weights, **options):
        """``runner`` is ``fp.unroll``, or takes the same arguments."""

        def loss(vector, batch):
            return (self.losses(vector, batch[0]) * batch[1]).mean()

        order = self.order[:, self.ranks.share(self.args.batch)]
        batches = list(zip(order, weights[order], strict=True))
        return runner(loss, self.start, batches, self.rule, state=self.state, group=self.ranks.group, **options)

    def scores(self):
        """The scores, and the trained vector."""
        args, weights, start = self.args, self.ones.clone().requires_grad_(), time.perf_counter()
        folder = args.out / "run"
        if not args.resume:
            for file in folder.glob(f"*.rank{self.ranks.rank}.pt"):
                file.unlink()

        options = {"snapshots": args.snapshots, "offload": args.offload, "every": args.every, "progress": True}
        run = self.train(partial(fp.StoredRun, folder), weights, **options)
        (gradient,) = run.grad(self.held_out_loss, [weights])
        scores, seconds = self.ranks.mean(gradient), time.perf_counter() - start
        if self.ranks.first:
            print(f"scored in {seconds:.0f} s; the process peaked at {common.peak_megabytes():,.0f} MB")
            torch.save(scores.cpu(), args.out / "scores.pt")
        return scores, run.vector

    @torch.no_grad()
    def changes(self, trained, removed):
        """For each row of ``removed``: how the held-out loss changes if training has that much less of each example."""
        rows = self.ranks.progress(0, len(removed), "retraining")
        vectors = (self.train(fp.unroll, self.ones - removed[i]).vector for i in rows)
        return torch.stack([self.held_out_loss(vector) for vector in vectors]) - self.held_out_loss(trained)


def rank_correlation(first, second):
    return torch.stack([first, second]).argsort().argsort().double().corrcoef()[0, 1].item()


def images(args, ranks):
    train, validation, test = (part.to(ranks.device) for part in mnist.load(args.data))
    count = len(train.labels)
    wrong = (torch.randperm(count) < count // 20).to(ranks.device)
    labels = (train.labels + wrong * torch.randint(1, 10, (count,)).to(ranks.device)) % 10
    layers = nn.Flatten(), nn.Linear(784, 128), nn.GELU(), nn.Linear(128, 10)  # ReLU's kinks would spoil the slope
    net = fp.flatten(nn.Sequential(*layers)).to(ranks.device)

    def losses(vector, index):
        return F.cross_entropy(fp.call(net, vector, train.images[index]), labels[index], reduction="none")

    def held_out_loss(vector):
        return F.cross_entropy(fp.call(net, vector, validation.images), validation.labels)

    training = Training(net, losses, held_out_loss, count, args, ranks)
    scores, trained = training.scores()
    removed = torch.stack([torch.randperm(count) < count // 100 for _ in range(args.subsets)]).to(scores)
    predicted, actual = -removed @ scores, training.changes(trained, removed)
    if not ranks.first:
        return
    rankings = {"score": scores, "training loss": losses(trained, slice(None))}
    found = {name: wrong[values.argsort(descending=True)].cumsum(0).cpu() for name, values in rankings.items()}

    with common.figure(args.out / "attribution.png") as drawing:
        left, right = drawing.subplots(1, 2)
        left.axline((0, 0), slope=1, color="lightgray")
        left.plot(predicted.cpu(), actual.cpu(), ".")
        left.set(title="Held-out loss without 1% of the images", xlabel="predicted change", ylabel="on retraining")
        for name, curve in found.items():
            right.plot(curve[: count // 4], label=f"highest {name} first")
        right.set(title="Wrong labels found", xlabel="images looked at")
        right.legend()
    print(f"test accuracy: {test.accuracy(lambda x: fp.call(net, trained, x)):.1%}")
    print(f"rank correlation with retraining (LDS): {rank_correlation(predicted, actual):.3f}")
    for name, curve in found.items():
        print(f"wrong labels among the {count // 20} images with the highest {name}: {curve[count // 20 - 1]}")


def passages(args, ranks):
    import language

    tokenizer, rows = language.tokenizer(args), language.rows(args, at_least=args.batch).to(ranks.device)
    query = tokenizer(args.query, return_tensors="pt").input_ids.to(ranks.device)
    model = language.model(args)  # in eval mode, so that retraining has no noise
    net = fp.flatten(language.RowLosses(model, args.chunked)).to(ranks.device)
    most = getattr(model.config, "max_position_embeddings", torch.inf)
    for option, length in (("--query", query.shape[1]), ("--length", args.length)):
        if not 2 <= length <= most:
            raise SystemExit(f"{option} must be between 2 and {most} tokens long, got {length}.")

    def query_loss(vector):
        return fp.call(net, vector, query)[0]

    training = Training(net, lambda w, index: fp.call(net, w, rows[index]), query_loss, len(rows), args, ranks)
    scores, trained = training.scores()
    best, seen = scores.argsort()[:3], training.order.unique()
    fractions = torch.tensor([0.1, 1.0] if args.check or not args.resume else []).to(scores)
    actual = training.changes(trained, fractions[:, None] * F.one_hot(best[0], len(rows))) if len(fractions) else []
    if not ranks.first:
        return

    with common.figure(args.out / "attribution.png") as drawing:
        axes = drawing.subplots()
        axes.stem(seen, scores.cpu()[seen], markerfmt=".", basefmt="lightgray")
        axes.set(title="Effect on the query's loss (below zero helps)", xlabel="passage", ylabel="score")
    print(f"{len(seen)} of {len(rows)} passages were trained on")
    print(f"the query's loss went from {query_loss(training.start):.3f} to {query_loss(trained):.3f}")
    for index in best:
        print(f"{scores[index]:+.4f}  passage {index}: {' '.join(tokenizer.decode(rows[index]).split())}")
    for fraction, change in zip(fractions, actual, strict=True):
        predicted = -fraction * scores[best[0]]
        print(f"with {fraction:.0%} less weight on the first: {predicted:+.4f} predicted, {change:+.4f} retrained")


def parse(argv):
    parser = common.options(__doc__, "data_attribution", iterations=None)
    parser.add_argument("--model", help="a causal language model, by name or as a folder")
    parser.add_argument("--data", type=Path, help=f"with --model, a text file. Otherwise {mnist.DATA_HELP}")
    parser.add_argument("--query", default=QUERY, help="with --model: the text whose loss is explained")
    parser.add_argument("--length", type=common.positive, default=64, help="tokens per passage (default: %(default)s)")
    parser.add_argument("--chunked", action="store_true", help="never hold all the logits; for a plain linear head")
    parser.add_argument("--subsets", type=common.positive, default=120, help="retrainings on MNIST (default: 120)")
    parser.add_argument("--batch", type=common.positive, help="examples per step")
    parser.add_argument("--lr", type=float, help="Adam's first rate, which falls to zero")
    parser.add_argument("--eps-root", type=float, help="smooths Adam, so that the slope holds for finite changes")
    parser.add_argument("--resume", action="store_true", help="use the run that is stored in --out")
    parser.add_argument("--check", action="store_true", help="with --model and --resume: retrain to check the scores")
    parser.add_argument("--every", type=common.positive, help="steps between the run's files")
    parser.add_argument("--snapshots", type=common.positive, help="how many steps' states to store")
    parser.add_argument("--offload", help="a folder for them (default: memory, or --out with --model)")
    args = parser.parse_args(argv)  # the defaults depend on --model
    parser.set_defaults(**{name: values[bool(args.model)] for name, values in DEFAULTS.items()})
    parser.set_defaults(offload=args.model and args.out)
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    with common.launched() as ranks:
        torch.manual_seed(args.seed)
        args.out.mkdir(parents=True, exist_ok=True)
        (passages if args.model else images)(args, ranks)


if __name__ == "__main__":
    main()
