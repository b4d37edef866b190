import pytest
import safetensors.torch
import scipy.optimize
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.data import DataLoader

import flatparam as fp
from tests.helpers import Tied, assert_identical, assert_same_state, normed, pair, probe, randn
from tests.zoo import hugging_face

ROWS = fp.select("0.weight")[[3, 1]]
BATCHES = torch.linspace(-2, 2, 72).view(24, 3).sin()


def assigned(net):
    net.flat_param.data = net.kept = net.flat_param.detach().clone()


def masked(net):
    return fp.MaskedOptimizer(net, torch.optim.AdamW, [ROWS], lr=0.05)


def seeded_net():
    torch.manual_seed(0)
    return fp.flatten(normed(torch.float32))


def by_hand(epochs):
    """Trains the rows, and from the second epoch the last layer too."""
    net = seeded_net()
    optimizer = masked(net)
    for epoch in range(epochs):
        if epoch == 1:
            optimizer.reselect([[ROWS, "3"]])
        for x in BATCHES.split(6):
            optimizer.zero_grad()
            probe(net(x)).backward()
            optimizer.step()
    return net


@pytest.mark.filterwarnings("ignore")  # Lightning advises on workers, loggers and its own deprecations
def test_lightning_with_resume(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = seeded_net()

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers[0].reselect([[ROWS, "3"]])

        def training_step(self, x):
            return probe(self.net(x))

        def configure_optimizers(self):
            return masked(self.net)

    def fit(epochs, **options):
        module = Module()
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False
        )
        trainer.fit(module, DataLoader(BATCHES, 6), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.net

    fit(2)
    assert_identical(fit(3, ckpt_path=tmp_path / "last.ckpt").state_dict(), by_hand(3).state_dict())


@pytest.mark.filterwarnings("ignore")
def test_lightning_clips_under_a_gradient_scaler():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, make_optimizer):
            super().__init__()
            self.net, self.make_optimizer = seeded_net(), make_optimizer

        def training_step(self, x):
            return probe(self.net(x).float())

        def configure_optimizers(self):
            return self.make_optimizer(self.net)

    def fit(make_optimizer):
        precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=0.5, plugins=precision, **quiet)
        trainer.fit(module := Module(make_optimizer), DataLoader(BATCHES, 6))
        return module.net.flat_param

    found = fit(lambda net: fp.MaskedOptimizer(net, torch.optim.SGD, ["*"], lr=0.1))
    assert_close(found, fit(lambda net: torch.optim.SGD(net.parameters(), lr=0.1)))
    assert (found - seeded_net().flat_param).norm() > 0.05


def test_accelerate_with_resume(tmp_path):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # it is global, and may have an earlier Trainer's bfloat16

    def fit(epochs):
        accelerator, net = Accelerator(cpu=True), seeded_net()
        model, optimizer, loader = accelerator.prepare(net, masked(net), DataLoader(BATCHES, 6))
        if epochs.start:
            accelerator.load_state(tmp_path)
        for epoch in epochs:
            if epoch == 1:
                optimizer.optimizer.reselect([[ROWS, "3"]])
            for x in loader:
                optimizer.zero_grad()
                accelerator.backward(probe(model(x)))
                optimizer.step()
        accelerator.save_state(tmp_path)
        return net

    fit(range(2))
    assert_identical(fit(range(2, 3)).state_dict(), by_hand(3).state_dict())


@pytest.mark.parametrize("make", [normed, Tied])
@pytest.mark.parametrize("change", [lambda net: None, lambda net: net.split(fp.select("*.weight")[[1, 0]]), assigned])
def test_default_saves_and_loads(make, change, tmp_path):
    import accelerate

    (net, twin), path = pair(make()), tmp_path / "model.safetensors"
    change(net)
    is_split = "flat_param" not in dict(net.named_parameters())
    assert is_split or next(iter(net.state_dict().values())).data_ptr() == net.flat_param.data_ptr()
    for save in (safetensors.torch.save_model, lambda m, _: accelerate.Accelerator(cpu=True).save_model(m, tmp_path)):
        save(twin, path)
        expected = safetensors.torch.load_file(path)
        save(net, path)
        assert_identical(safetensors.torch.load_file(path), expected)
    safetensors.torch.save_model(net, path)
    safetensors.torch.load_model(other := fp.flatten(make()), path)
    assert_same_state(other, twin)


def test_save_pretrained(tmp_path):
    net = fp.flatten(hugging_face("gpt2", False)[0].inner)
    net.flat_param.data.add_(1)
    net.module.save_pretrained(tmp_path)
    assert_identical(net.layout.pack(type(net.module).from_pretrained(tmp_path).state_dict()), net.flat_param)


def test_resizing_embeddings_is_refused_and_changes_nothing():
    net, twin = pair(hugging_face("gpt2", False)[0].inner.eval())
    with pytest.raises(ValueError, match="Resize layers before flatten"):
        net.module.resize_token_embeddings(50, mean_resizing=False)
    assert_same_state(net, twin)
    assert_identical(net(torch.tensor([[1, 2]])).logits, twin(torch.tensor([[1, 2]])).logits)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7), "use_buffers": True}])
def test_averaged_model(split, options):
    net, twin = pair(normed())
    if split:
        net.split(ROWS, "3")
    averages = [swa_utils.AveragedModel(model, **options) for model in (net, twin)]
    for _ in range(3):
        state = normed().state_dict()
        for model, average in zip((net, twin), averages, strict=True):
            model.load_state_dict(state)
            average.update_parameters(model)
    for average in averages:
        swa_utils.update_bn(BATCHES.double().split(6), average)
    assert_same_state(*averages)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint(tmp_path):
    def step(net, optimizer):
        optimizer.zero_grad()
        probe(net(BATCHES)).backward()
        optimizer.step()

    net, other, plain = by_hand(1), seeded_net(), normed(torch.float32)
    optimizer, resumed = masked(net), masked(other)
    step(net, optimizer)
    dcp.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
    step(other, resumed)  # dcp loads in place, so the state must exist
    state = {"model": other.state_dict(), "optimizer": resumed.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    other.load_state_dict(state["model"]), resumed.load_state_dict(state["optimizer"])
    dcp.load({"model": plain.state_dict()}, checkpoint_id=tmp_path)
    assert_same_state(plain, net)
    step(net, optimizer), step(other, resumed)
    assert_identical(other.state_dict(), net.state_dict())


def test_scipy_minimises_the_vector():
    net, x, y = fp.flatten(nn.Linear(3, 1).double()), randn(20, 3), randn(20, 1)

    def objective(values):
        vector = torch.tensor(values, requires_grad=True)
        loss = F.mse_loss(fp.call(net, vector, x), y)
        return loss.item(), torch.autograd.grad(loss, vector)[0].numpy()

    found = scipy.optimize.minimize(objective, net.flat_param.detach().numpy(), jac=True, tol=1e-10).x
    assert_close(torch.tensor(found), torch.linalg.lstsq(F.pad(x, (0, 1), value=1), y).solution[:, 0])
