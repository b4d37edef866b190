"""Distil a data set into ten images that train a ConvNet from any initialisation.

The method is backpropagation through random truncated windows (Feng, Vedantam and Kempe, 2024), and `real_loss` holds
all of it. The rest is the outer loop, evaluation and checkpoints.
After a kill, the same command goes on. Under torchrun, each rank trains a network of its own in every iteration.
"""

import time
import zlib
from functools import partial
from pathlib import Path

import cifar
import common
import mnist
import torch
import torch.nn.functional as F
from torch import nn

import flatparam as fp


def real_loss(net, start, synthetic, real, steps_before, args):
    """Train from the weights ``start`` on the ``synthetic`` images, and return the loss on the ``real`` ones.

    Only the last ``args.window`` steps are differentiated, because the gradient through many more is mostly noise.
    ``steps_before`` is random, so the windows cover all of training between them.
    """

    def loss(weights, batch):
        return F.cross_entropy(fp.call(net, weights, augment(batch.images, args.augment)), batch.labels)

    rule = fp.adam(inner_rate(args, args.width), eps_root=1e-5)  # eps_root smooths the meta-gradient
    with torch.no_grad():
        early = fp.unroll(loss, start, [synthetic] * steps_before, rule, cuda_graph=True)
    late = fp.unroll(loss, early.vector, [synthetic] * args.window, rule, state=early.state, cuda_graph=True)
    return F.cross_entropy(in_chunks(partial(fp.call, net, late.vector), real.images), real.labels)


def convnet(shape, width):
    """The papers' network, for images of this ``shape``: three blocks. One group for each channel is instance norm."""
    channels, rows, columns = shape
    layers = []
    for inputs in (channels, width, width):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(width, width), nn.ReLU(), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * (rows // 8) * (columns // 8), 10))


def augment(images, strength):
    """Shift, scale, turn and shear each image at random, differentiably. Photographs are mirrored too."""
    if strength:
        device = images.device  # a CUDA graph cannot replay the host's random numbers
        matrices = torch.eye(2, 3, device=device) + strength * (2 * torch.rand(len(images), 2, 3, device=device) - 1)
        if images.shape[1] == 3:
            matrices[:, 0] *= 2 * torch.randint(2, (len(images), 1), device=device) - 1
        grid = F.affine_grid(matrices.to(images), images.shape, align_corners=False)
        images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return images.to(memory_format=torch.channels_last)  # pooling is then faster on the CPU


def in_chunks(model, images):
    """On the CPU, activations that fit its cache are faster."""
    chunks = images.split(16) if images.is_cpu else [images]
    return torch.cat([model(chunk.to(memory_format=torch.channels_last)) for chunk in chunks])


def inner_rate(args, width):
    """Adam moves each weight by about its rate, so a network that is twice as wide needs half the rate."""
    return args.rate * TESTED_WIDTH / width


# Evaluation, in plain torch.

TESTED_WIDTH = 128
# On the validation images, new networks do a little better with more and smaller steps than were unrolled.
TESTED_STEPS = 60
TESTED_SHARE_OF_RATE = 2 / 3


def accuracy_of_new_network(synthetic, part, args):
    images, labels = (tensor.detach() for tensor in synthetic)
    model = convnet(images.shape[1:], TESTED_WIDTH).to(images.device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), TESTED_SHARE_OF_RATE * inner_rate(args, TESTED_WIDTH))
    for _ in range(TESTED_STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(augment(images, args.augment)), labels).backward()
        optimizer.step()
    return part.accuracy(partial(in_chunks, model))


# The outer loop.

SAVE_EVERY = 25
VALIDATIONS = 8
LABEL_RATE = 0.002
FEW_IMAGES = 10_000  # a smaller training set is augmented too, so that it is not learned by heart


class Distilled(nn.Module):
    """It starts from each class's mean image, or from several means of its parts."""

    def __init__(self, train, args):
        super().__init__()
        classes = [train.images[train.labels == label] for label in range(10)]
        if min(map(len, classes)) < args.images_per_class:
            raise SystemExit(
                f"--data must have {args.images_per_class} or more training images of each of ten classes."
            )
        means = [part.mean(0) for images in classes for part in images.tensor_split(args.images_per_class)]
        self.images = nn.Parameter(torch.stack(means))
        one_hot = torch.eye(10, device=train.images.device).repeat_interleave(args.images_per_class, 0)
        self.labels = nn.Parameter(one_hot, requires_grad=args.learn_labels)
        self.typical_norm = nn.Buffer(one_hot.new_tensor(torch.inf))  # of the meta-gradient

    def batch(self):
        return mnist.Part(self.images, self.labels)

    def clip_gradient(self):
        """Now and then a window's gradient is many times the usual one."""
        limit = 2 * self.typical_norm
        norm = nn.utils.clip_grad_norm_(self.parameters(), limit.item())
        if not norm.isfinite():
            raise SystemExit("the meta-gradient is not finite. Start again with a lower --rate or --lr.")
        self.typical_norm.copy_(norm if limit.isinf() else self.typical_norm.lerp(norm.minimum(limit), 0.1))


def distill(model, args, ranks, train, validation):
    """Return the validation curve, and the seconds that all parts of the run have taken."""
    groups = [{"params": model.images}, {"params": model.labels, "lr": LABEL_RATE}]
    optimizer = torch.optim.Adam(groups, args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
    checkpoint = Checkpoint(args, train, model=model, optimizer=optimizer, schedule=schedule)
    first, curve, seconds = checkpoint.restore(ranks)
    began = time.perf_counter() - seconds

    shape = model.images.shape[1:]
    net = fp.flatten(convnet(shape, args.width)).to(ranks.device)
    progress = ranks.progress(first, args.iterations)
    for iteration in progress:
        # Seeded by the iteration, so a resumed run draws what an unbroken one would. All ranks take as many steps.
        torch.manual_seed(hash((args.seed, iteration)) % 2**32)
        steps_before = int(torch.randint(args.steps - args.window + 1, ()))
        torch.manual_seed(hash((args.seed, iteration, ranks.rank)) % 2**32)
        start = net.layout.pack(convnet(shape, args.width).state_dict()).to(ranks.device)
        real = train.sample(args.batch)
        if len(train.labels) < FEW_IMAGES:
            real = real._replace(images=augment(real.images, args.augment))
        optimizer.zero_grad()
        real_loss(net, start, model.batch(), real, steps_before, args).backward()
        for tensor in filter(lambda tensor: tensor.requires_grad, model.parameters()):
            tensor.grad = ranks.mean(tensor.grad)
        model.clip_gradient()
        optimizer.step()
        schedule.step()
        model.labels.detach().clamp_(min=0)  # a negative target would make the inner loss unbounded

        done = iteration + 1
        if ranks.first and (done % max(args.iterations // VALIDATIONS, SAVE_EVERY) == 0 or done == args.iterations):
            curve[done] = accuracy_of_new_network(model.batch(), validation.take(slice(1000)), args)
            progress.set_postfix_str(f"validation {curve[done]:.1%}", refresh=False)
        if ranks.first and (done % SAVE_EVERY == 0 or done == args.iterations):
            checkpoint.save(done, curve, time.perf_counter() - began)
    return curve, time.perf_counter() - began


class Checkpoint:
    def __init__(self, args, train, **parts):
        self.path, self.parts, self.must_exist = args.out / "checkpoint.pt", parts, args.resume
        self.settings = common.settings(args) | {"data": zlib.crc32(train.images.cpu().numpy())}

    def save(self, done, curve, seconds):
        state = {name: part.state_dict() for name, part in self.parts.items()}
        common.save(state | {"settings": self.settings, "done": done, "curve": curve, "seconds": seconds}, self.path)

    def restore(self, ranks):
        """Return the iterations that are done, their validation curve and their seconds."""
        saved = ranks.from_first(torch.load(self.path, "cpu") if ranks.first and self.path.exists() else None)
        if saved is None and self.must_exist:
            raise SystemExit(f"--resume: there is no {self.path}. Give the --out of the earlier run.")
        if saved is None:
            return 0, {}, 0.0
        if changed := [name for name, value in self.settings.items() if saved["settings"].get(name) != value]:
            option = f"--{changed[0].replace('_', '-')}"
            raise SystemExit(f"{self.path} is from a run with another {option}. Give another --out, or delete it.")
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])
        return saved["done"], saved["curve"], saved["seconds"]


DATA_HELP = f"CIFAR-10's archive or folder; or for MNIST and Fashion-MNIST, {mnist.DATA_HELP}"


def load(path):
    """The training, validation and test parts of MNIST, Fashion-MNIST or CIFAR-10."""
    if path is None:
        return mnist.load()
    path = path.expanduser()
    if not path.exists():
        raise SystemExit(f"--data: there is no {path}. Give {DATA_HELP}.")
    photographs = cifar.find(path)
    folders = [path / name for name in ("MNIST", "FashionMNIST") if (path / name).is_dir()]  # torchvision's
    if len(found := [each for each in (photographs, *folders) if each]) > 1:
        raise SystemExit(f"--data: {path} holds several data sets. Give one of {', '.join(map(str, found))}.")
    return cifar.load(photographs) if photographs else mnist.load(folders[0] if folders else path)


def parse(argv):
    parser = common.options(__doc__, "distill_convnet", iterations=2400)

    def add(name, kind, default, meaning):
        parser.add_argument(name, type=kind, default=default, help=f"{meaning} (default: %(default)s)")

    parser.add_argument("--data", type=Path, help=DATA_HELP)
    add("--images-per-class", common.positive, 1, "distilled images")
    parser.add_argument("--learn-labels", action="store_true", help="learn a soft label for each image too")
    add("--width", common.positive, 64, f"of the networks that distil. Those that are tested have {TESTED_WIDTH}")
    add("--steps", common.positive, 20, "the most inner steps")
    add("--window", common.positive, 10, "how many of them are differentiated")
    add("--rate", float, 0.00125, f"the inner Adam's rate at width {TESTED_WIDTH}")
    add("--augment", float, 0.05, "the strength of the random distortions, or 0 for none")
    add("--batch", common.positive, 96, "real images for each network")
    add("--lr", float, 0.1, "the outer Adam's first rate")
    add("--networks", common.positive, 10, "how many new ones are tested")
    parser.add_argument("--resume", action="store_true", help="insist on a checkpoint in --out. One is always used")
    args = parser.parse_args(argv)
    if args.window > args.steps:
        parser.error(f"--window must be at most --steps, {args.steps}, got {args.window}")
    if args.out.is_file():
        parser.error(f"--out must be a folder, but {args.out} is a file")
    return args


def main(argv=None):
    args = parse(argv)
    with common.launched() as ranks:
        args.out.mkdir(parents=True, exist_ok=True)
        train, validation, test = (part.to(ranks.device) for part in load(args.data))
        model = Distilled(train, args)
        curve, seconds = distill(model, args, ranks, train, validation)
    if not ranks.first:
        return

    torch.save(
        {"images": model.images.detach().cpu(), "labels": model.labels.detach().cpu()}, args.out / "distilled.pt"
    )
    common.plot_distillation(args.out / "distilled.png", model.images, curve)
    print(f"distilled in {seconds:.0f} s; the process peaked at {common.peak_megabytes():,.0f} MB")
    torch.manual_seed(args.seed)
    networks = ranks.progress(0, args.networks, "testing")
    accuracies = torch.tensor([accuracy_of_new_network(model.batch(), test, args) for _ in networks])
    print(
        f"{args.networks} new networks of width {TESTED_WIDTH}: from {accuracies.min():.1%} to {accuracies.max():.1%}"
    )
    print(f"test accuracy: {accuracies.mean():.1%}")


if __name__ == "__main__":
    main()
