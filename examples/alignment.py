"""Learning without the transposed weights: five ways to train one MLP, and their angle to the true gradient.

Feedback alignment is from Lillicrap et al. (2016), direct feedback alignment from Nøkland (2016), and sign
symmetry from Liao, Leibo and Poggio (2016).
"""

import common
import mnist
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import flatparam as fp

METHODS = {
    "backprop": lambda net: None,
    "feedback alignment": fp.feedback_alignment,
    "direct feedback alignment": lambda net: fp.direct_feedback(net, "2", "4"),
    "sign symmetry": lambda net: fp.substitute(net, "*", backward=lambda w: w.sign() * w.abs().mean()),
    "last layer only": lambda net: fp.split(net, "5"),
}


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 10)
    )


def angle(net, plain, batch):
    """Degrees between the first layer's gradient under ``net``'s rule and under backpropagation."""
    weights = {name: weight.detach().requires_grad_() for name, weight in net.named_parameters()}
    outputs = (torch.func.functional_call(model, weights, batch.images) for model in (net, plain))
    losses = (F.cross_entropy(output, batch.labels) for output in outputs)
    ruled, true = (torch.autograd.grad(loss, weights["1.weight"])[0].flatten() for loss in losses)
    return F.cosine_similarity(ruled, true, 0).clamp(-1, 1).acos().rad2deg().item()


def main(argv=None):
    parser = common.options(__doc__, "alignment", iterations=1500)
    parser.add_argument("--data", help=mnist.DATA_HELP)
    parser.add_argument("--compile", action="store_true", help="train through torch.compile")
    args = parser.parse_args(argv)
    train, validation, test = mnist.load(args.data)
    results = {}
    with common.figure(args.out / "alignment.png") as drawing:
        left, right = drawing.subplots(1, 2)
        for index, (name, prepare) in enumerate(METHODS.items()):
            torch.manual_seed(args.seed)
            net, plain, curve = mlp(), mlp(), []
            prepare(net)
            run = torch.compile(net) if args.compile else net
            optimizer = torch.optim.Adam(net.parameters(), 0.002, fused=True)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
            for iteration in trange(args.iterations, desc=name):
                if iteration % 50 == 0:
                    curve.append((iteration, 100 * validation.accuracy(net), angle(net, plain, validation)))
                batch = train.sample(64)
                optimizer.zero_grad()
                F.cross_entropy(run(batch.images), batch.labels, label_smoothing=0.1).backward()
                optimizer.step()
                schedule.step()
            results[name] = test.accuracy(net)
            iterations, accuracies, angles = zip(*curve, strict=True)
            left.plot(iterations, accuracies, f"C{index}", label=name)
            if name not in ("backprop", "last layer only"):
                right.plot(iterations, angles, f"C{index}")
        left.set(xlabel="iteration", ylabel="validation accuracy (%)", ylim=(60, 100))
        left.legend(fontsize="small")
        right.set(xlabel="iteration", ylabel="first layer's angle to the true gradient (°)", ylim=(0, 100))
    for name, accuracy in results.items():
        print(f"{name}: {accuracy:.1%}")


if __name__ == "__main__":
    main()
