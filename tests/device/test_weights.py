"""A flat model's memory and caches, on a device."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import flatparam as fp
from flatparam._flat import vector
from flatparam._torch import memory
from tests.device.chosen import DEVICE, simulator
from tests.helpers import Tied, assert_same_state, gradient, mlp, pair


def test_noise_that_a_layer_keeps_is_not_drawn_again():
    class Noisy(nn.Linear):
        noise = None

        def forward(self, x):
            if self.noise is None:
                self.noise = torch.randn_like(x)
            return super().forward(x + self.noise)

    net, x = fp.flatten(Noisy(3, 3).to(DEVICE)), torch.ones(3, device=DEVICE)
    first, second = (fp.call(net, net.flat_param.detach().clone(), x) for _ in range(2))
    assert torch.equal(first, second)


def test_safetensors_saves_the_model(tmp_path):
    net, twin = pair(mlp(dtype=torch.float32).to(DEVICE))
    safetensors.torch.save_model(net, tmp_path / "model.safetensors")
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), twin.cpu().state_dict())


def test_a_device_whose_storages_cannot_be_sliced(monkeypatch, tmp_path):
    """Such as MPS. The weights are plain views of the vector there."""
    for module in (memory, vector):
        monkeypatch.setattr(module, "can_slice_storage", lambda view: view.is_cpu and view.numel() > 0)
    net, twin = pair(mlp(dtype=torch.float32).to(DEVICE))
    for layers, model in ((net.module, net), (twin, twin)):
        backup = layers[0].weight.data
        layers[0].weight.data = 2 * backup
        model(torch.ones(3, device=DEVICE))
        layers[0].weight.data = backup
        model.state_dict()["2.bias"].add_(1)
    assert_same_state(net, twin)
    safetensors.torch.save_file(net.state_dict(), tmp_path / "model.safetensors")
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), twin.cpu().state_dict())


WAYS_TO_RUN = {
    "own weights": lambda net, x: net(x),
    "the module itself": lambda net, x: net.module(x),
    "a matrix's row": lambda net, x: fp.call(net, torch.stack([net.flat_param] * 2)[1], x),
    "a row under torch.func": lambda net, x: torch.func.vjp(
        lambda w: fp.call(net, w, x), torch.stack([net.flat_param] * 2)[1]
    )[0],
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_a_half_precision_product_gets_aligned_weights(way, monkeypatch):
    offsets = set()

    def note(operator, tensors):
        if operator is torch.ops.aten.addmm.default:
            offsets.update(tensor.data_ptr() % 16 for tensor in tensors)

    net, twin = pair(mlp(8, 3, 8, dtype=torch.float16).to(DEVICE))
    x = torch.randn(2, 8).half().to(DEVICE)
    if simulator is not None:
        monkeypatch.setattr(simulator, "observers", [note])
    with torch.no_grad():
        assert_close(WAYS_TO_RUN[way](net, x), twin(x))
    assert simulator is None or offsets == {0}


@pytest.mark.parametrize("value", [0.0, 0.3, 0.9, 0.9999])
def test_a_learned_beta_is_accurate_without_float64(value):
    def run(beta):
        start = torch.tensor([0.5, -1.0]).to(beta)
        rule = fp.adam(0.1, (beta, 0.99))
        end = fp.unroll(lambda w, _: w.sin().sum(), start, range(3), rule).vector
        return end.double().cpu(), gradient(end.sum(), beta).isfinite().cpu()

    beta = torch.tensor(value)
    assert_close(run(beta.to(DEVICE).requires_grad_()), run(beta.double().requires_grad_()), rtol=2e-6, atol=0)


def test_a_split_model_with_a_tied_weight_moves_back_to_the_cpu():
    model = copy.deepcopy(twin := Tied().float())
    (leaf,) = fp.split(model.to(DEVICE), fp.select("embed.weight")[:2])
    leaf.data += 1
    twin.embed.weight.data[:2] += 1
    assert_same_state(model.cpu(), twin)


def test_a_mask_may_stay_on_the_cpu_and_a_state_or_a_vector_of_rates_is_named():
    def end(vector, rule, **options):
        return fp.unroll(lambda w, _: w.sin().sum(), vector, range(2), rule, **options).vector.cpu()

    start, mask, adam = torch.ones(2), torch.tensor([True, False]), fp.adam(0.1)
    assert_close(end(start.to(DEVICE), adam, mask=mask), end(start, adam, mask=mask))
    with pytest.raises(ValueError, match="state has its 'exp_avg' on cpu"):
        end(start.to(DEVICE), adam, state=adam.init(start))
    with pytest.raises(ValueError, match="lr is on cpu"):
        end(start.to(DEVICE), fp.sgd(torch.ones(2)))
