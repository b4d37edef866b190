"""Models that people use, each with a way to feed it. ``ZOO[name]()`` gives (model, args, kwargs)."""

import warnings

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint

from tests.helpers import mlp, randn


class First(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)[0]


class Checkpointed(nn.Module):
    def __init__(self, block=None, reentrant=False):
        super().__init__()
        self.first = nn.Linear(3, 3)
        self.block = mlp(3, 4, 3) if block is None else block
        self.reentrant = reentrant
        self.double()

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.block, self.first(x), use_reentrant=self.reentrant)
        return x


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )

    def forward(self, x):
        return (x + super().forward(x)).relu()


def resnet():
    stem = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*stem, Residual(4), Residual(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


class Packed(First):
    def forward(self, x):
        output, state = self.inner(rnn.pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False))
        return torch.cat([t.flatten() for t in (output.data, *state)])


def weight_normed():
    return nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 4)), nn.Tanh(), nn.Linear(4, 3))


def legacy(wrap, *args):
    with warnings.catch_warnings(action="ignore"):
        return wrap(nn.Linear(3, 4).double(), *args)


def hugging_face(kind, checkpointing):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
    text = {"input_ids": torch.randint(1, 11, (2, 5)), "attention_mask": torch.tensor([[1] * 5, [1] * 3 + [0] * 2])}
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=11, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
        model, inputs = transformers.GPT2LMHeadModel(config), text
    elif kind == "bert":
        config = transformers.BertConfig(vocab_size=11, intermediate_size=8, max_position_embeddings=8, **sizes)
        model, inputs = transformers.BertForMaskedLM(config), text
    else:
        config = transformers.ViTConfig(image_size=4, patch_size=2, intermediate_size=8, **sizes)
        model, inputs = transformers.ViTForImageClassification(config), {"pixel_values": randn(2, 3, 4, 4)}
    if checkpointing:
        with warnings.catch_warnings(action="ignore"):  # later releases prefer another name for it
            model.gradient_checkpointing_enable()
    return First(model), (), inputs


def fed(make, *shapes):
    return lambda: (make(), tuple(randn(*shape) for shape in shapes), {})


def after_linear(make, *shape):
    """A layer whose input depends on the weights too."""
    return fed(lambda: nn.Sequential(nn.Linear(shape[-1], shape[-1]), make()), shape)


def attention(need_weights, **options):
    masks = {"key_padding_mask": torch.tensor([[False, False, True]] * 2), "need_weights": need_weights}
    return lambda: (First(nn.MultiheadAttention(4, 2, **options)), (randn(3, 2, 4),) * 3, masks)


ZOO = {
    "ResNet": fed(resnet, (4, 2, 8, 8)),
    "ResNet, eval": fed(lambda: resnet().eval(), (4, 2, 8, 8)),
    "LSTM": fed(lambda: First(nn.LSTM(3, 4, 2, dropout=0.3, bidirectional=True, batch_first=True)), (2, 4, 3)),
    "LSTM, projected": fed(lambda: First(nn.LSTM(3, 4, 2, bias=False, proj_size=2)), (4, 3)),
    "LSTM, packed": fed(lambda: Packed(nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)), (4, 3, 3)),
    "GRU, packed": fed(lambda: Packed(nn.GRU(3, 4, 2, bidirectional=True)), (4, 3, 3)),
    "RNN": fed(lambda: First(nn.RNN(3, 4)), (4, 2, 3)),
    "RNN, relu": fed(lambda: First(nn.RNN(3, 4, nonlinearity="relu")), (4, 2, 3)),
    "LSTMCell": fed(lambda: First(nn.LSTMCell(3, 4)), (2, 3)),
    "GRUCell": fed(lambda: nn.GRUCell(3, 4), (2, 3), (2, 4)),
    "RNNCell": fed(lambda: nn.RNNCell(3, 4, bias=False), (2, 3), (2, 4)),
    "Transformer": fed(lambda: nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True), (2, 3, 4), (2, 5, 4)),
    "Transformer, eval": fed(lambda: nn.Transformer(4, 2, 1, 1, 8, batch_first=True).eval(), (2, 3, 4), (2, 5, 4)),
    "MultiheadAttention": attention(False),
    "MultiheadAttention, weights": attention(True, add_bias_kv=True),
    "Bilinear": fed(lambda: nn.Bilinear(2, 3, 4), (5, 2), (5, 3)),
    "Embedding": lambda: (nn.Embedding(5, 3), (torch.tensor([1, 1, 4]),), {}),
    "Conv1d": after_linear(lambda: nn.Conv1d(2, 4, 3, 2, 1, groups=2, padding_mode="reflect"), 2, 2, 6),
    "Conv3d": after_linear(lambda: nn.Conv3d(2, 2, 2), 1, 2, 3, 3, 3),
    "ConvTranspose2d": after_linear(lambda: nn.ConvTranspose2d(2, 2, 2, 2), 1, 2, 3, 3),
    "BatchNorm3d": after_linear(lambda: nn.BatchNorm3d(2, momentum=None), 2, 2, 2, 2, 3),
    "SyncBatchNorm": after_linear(lambda: nn.SyncBatchNorm(3).eval(), 4, 3),
    "InstanceNorm2d": after_linear(lambda: nn.InstanceNorm2d(2, affine=True), 2, 2, 3, 3),
    "GroupNorm": after_linear(lambda: nn.GroupNorm(2, 4), 2, 4, 3),
    "LayerNorm": after_linear(lambda: nn.LayerNorm(3), 2, 3),
    "LayerNorm, no weights": after_linear(lambda: nn.LayerNorm(3, elementwise_affine=False), 2, 3),
    "RMSNorm": after_linear(lambda: nn.RMSNorm(3), 2, 3),
    "LocalResponseNorm": after_linear(lambda: nn.LocalResponseNorm(2, 1.0), 2, 3, 3),
    "PReLU": after_linear(nn.PReLU, 4, 3),
    "activations": after_linear(lambda: nn.Sequential(nn.GELU(), nn.SiLU(), nn.Mish(), nn.ELU(), nn.GLU()), 3, 4),
    "Hardsigmoid": after_linear(lambda: nn.Sequential(nn.Hardsigmoid(), nn.Hardswish(), nn.Hardsigmoid(True)), 3, 4),
    "Upsample": after_linear(lambda: nn.Upsample(scale_factor=2, mode="bicubic"), 1, 1, 3, 3),
    "AdaptiveLogSoftmax": lambda: (
        First(nn.AdaptiveLogSoftmaxWithLoss(8, 6, [2], 2.0)),
        (randn(3, 8), torch.tensor([0, 3, 5])),
        {},
    ),
    "weight_norm": fed(weight_normed, (2, 3)),
    "weight_norm, legacy": fed(lambda: legacy(nn.utils.weight_norm), (2, 3)),
    "weight_norm, whole": fed(lambda: legacy(parametrizations.weight_norm, "weight", None), (2, 3)),
    "spectral_norm, eval": fed(lambda: legacy(parametrizations.spectral_norm).eval(), (2, 3)),
    "spectral_norm, legacy, eval": fed(lambda: legacy(nn.utils.spectral_norm).eval(), (2, 3)),
    "orthogonal": fed(lambda: parametrizations.orthogonal(nn.Linear(3, 3).double()), (2, 3)),
    "prune": fed(lambda: legacy(prune.l1_unstructured, "weight", 0.3), (2, 3)),
    "checkpoint": fed(Checkpointed, (2, 3)),
    "checkpoint, nested": fed(lambda: Checkpointed(Checkpointed()), (2, 3)),
    "checkpoint, BatchNorm": fed(lambda: Checkpointed(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2))), (6, 3)),
    "checkpoint, LSTM": fed(lambda: Checkpointed(First(nn.LSTM(3, 3))), (2, 3)),
    "checkpoint, weight_norm": fed(lambda: Checkpointed(weight_normed()), (2, 3)),
}
for kind in ("gpt2", "bert", "vit"):
    ZOO[kind] = lambda kind=kind: hugging_face(kind, False)
    ZOO[f"{kind}, checkpointing"] = lambda kind=kind: hugging_face(kind, True)
