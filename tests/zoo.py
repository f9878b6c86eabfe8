"""Small models that between them use every layer kind and every odd habit that the engine must get right.

Each entry builds (model, inputs). FAST ones must not leave vmap; SLOW ones cannot stay in it.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from dpadv.models import build_model
from dpadv.models.wide_resnet import StandardisedConv2d

B = 6


class Net(nn.Module):
    """A model from a function of (self, *inputs) and named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randn(*shape):
    return torch.randn(B, *shape)


def tokens(length=5, vocabulary=11):
    return torch.randint(vocabulary, (B, length))


def shaken(layer):
    """Away from the initial ones and zeros, which would hide mistakes."""
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            tensor.data.add_(torch.rand_like(tensor))
    return layer


def one(layer, *shape):
    return lambda: (shaken(layer()), (randn(*shape),))


def built_in(name):
    return lambda: (build_model(name, (3, 25, 24), 4), (torch.rand(B, 3, 25, 24),))


def after_conv(layer):
    return lambda: (nn.Sequential(nn.Conv2d(2, 4, 3), shaken(layer()), nn.ReLU(inplace=True)), (randn(2, 6, 5),))


def net(function, *shape, **parts):
    return lambda: (Net(function, **{name: make() for name, make in parts.items()}), (randn(*shape),))


def linear(inputs=40, outputs=40):
    return lambda: nn.Linear(inputs, outputs)


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def recurrent(kind, **options):
    def run(m, x):
        out, state = m.rnn(x if m.rnn.batch_first else x.transpose(0, 1))
        state = state if isinstance(state, torch.Tensor) else torch.cat(state, -1)
        return torch.cat([(out if m.rnn.batch_first else out.transpose(0, 1)).flatten(1), *state], 1)

    return net(run, 5, 24, rnn=lambda: kind(24, 32, **options))


def standardised(m, x):
    weight = m.conv.weight
    weight = (weight - weight.mean((1, 2, 3), keepdim=True)) / weight.std((1, 2, 3), keepdim=True)
    return F.conv2d(x, weight, m.conv.bias, padding=1)


EACH = (1, 2, 3)


def _by_var_mean(w):
    var, mean = torch.var_mean(w, dim=EACH, keepdim=True, unbiased=False)
    return (w - mean) * torch.rsqrt(var + 1e-2)


def _by_chained_means(w):
    w = w - w.mean(dim=1, keepdim=True).mean(dim=2, keepdim=True).mean(dim=3, keepdim=True)
    return w / (w.view(w.size(0), -1).std(dim=1).view(-1, 1, 1, 1) + 1e-2).expand_as(w)


def _by_squares(w):
    rows = w.flatten(1)
    centred = rows - rows.mean(-1)[:, None]
    return (1.7 * centred / (centred.pow(2).sum(1, keepdim=True) + 1e-2) ** 0.5).reshape_as(w)


def _with_a_floor(w):
    std, mean = torch.std_mean(w, EACH, keepdim=True)
    return (1 / torch.max(std, std.detach().mean())) * (w - mean)


def _permuted(w):
    filters = w.permute(0, 2, 3, 1)
    return F.layer_norm(filters, filters.shape[1:], eps=1e-2).permute(0, 3, 1, 2)


def _edited(w):
    centred = w - w.mean(EACH, keepdim=True)
    centred[:, 0] *= 2
    return centred / (w.std(EACH, keepdim=True) + 1e-2)


def _hooked(w):
    centred = w - w.mean(EACH, keepdim=True)
    weight = centred / (w.std(EACH, keepdim=True) + 1e-2)
    centred.register_hook(lambda grad: 2 * grad)
    return weight


# Functions of a weight [4, 4, 3, 3] that the engine must recognise as standardisation, and near misses.
STANDARDISATIONS = {
    "std": lambda w: (w - w.mean(EACH, keepdim=True)) / (w.std(EACH, keepdim=True) + 1e-2),
    "var": lambda w: (w - w.mean(EACH, True)) / torch.sqrt(w.var(EACH, correction=0, keepdim=True).clamp(min=3e-3)),
    "var_mean": _by_var_mean,
    "chained means": _by_chained_means,
    "squares": _by_squares,
    "floor": _with_a_floor,
    "layer norm": lambda w: F.layer_norm(w, w.shape[1:]),
    "layer norm, permuted": _permuted,
    "centring alone": lambda w: w - w.mean(EACH, keepdim=True),
    "detached spread": lambda w: (w - w.mean(EACH, keepdim=True)) / w.detach().std(EACH, keepdim=True),
    "growing with the spread": lambda w: (w - w.mean(EACH, keepdim=True)) * w.var(EACH, keepdim=True) * 100,
}
NEAR_MISSES = {
    "over inputs": lambda w: (w - w.mean((0, 2, 3), keepdim=True)) / w.std((0, 2, 3), keepdim=True),
    "over everything": lambda w: (w - w.mean()) / w.std(),
    "part of a mean": lambda w: (w - w.mean((2, 3), keepdim=True)) / w.std(EACH, keepdim=True),
    "part of a spread": lambda w: (w - w.mean(EACH, keepdim=True)) / w.std((2, 3), keepdim=True),
    "not centred": lambda w: w / w.std(EACH, keepdim=True),
    "detached mean": lambda w: (w - w.mean(EACH, keepdim=True).detach()) / w.std(EACH, keepdim=True),
    "twice the mean": lambda w: torch.sub(w, w.mean(EACH, keepdim=True), alpha=2),
    "misaligned": lambda w: (w - w.mean(EACH)[:, None, None]) / w.std(EACH)[:, None, None],
    "left permuted": lambda w: F.layer_norm(w, w.shape[1:]).permute(0, 1, 3, 2),
    "reshaped, not permuted back": lambda w: F.layer_norm(w.movedim(1, -1), (3, 3, 4)).reshape(w.shape),
    "shifted": lambda w: F.layer_norm(w, w.shape[1:]) + w.std(EACH, keepdim=True),
    "gain for each entry": lambda w: F.layer_norm(w, w.shape[1:], torch.arange(36).to(w).view(4, 3, 3) / 36),
    "mask": lambda w: F.layer_norm(w, w.shape[1:]) * torch.arange(3).to(w),
    "largest spread": lambda w: (w - w.mean(EACH, keepdim=True)) / w.std(EACH, keepdim=True).max(),
    "twice over": lambda w: F.layer_norm(F.layer_norm(w, w.shape[1:], eps=1e-2), w.shape[1:], eps=1.0),
    "edited in place": _edited,
    "hooked": _hooked,
}


def conv_with(function):
    return net(lambda m, x: F.conv2d(x, function(m.conv.weight), m.conv.bias, padding=1), 4, 5, 5, conv=conv)


def standardised_conv(inputs, outputs, **options):
    return lambda: StandardisedConv2d(inputs, outputs, 3, **options)


def _standard(layer):
    return F.layer_norm(layer.weight, layer.weight.shape[1:], eps=1e-3) * 0.1


def residual_in_place(m, x):
    hidden = m.a(x)
    out = m.b(hidden.relu_())
    out += hidden
    return out.relu_()


def write_through_view(m, x):
    hidden = m.conv(x)
    hidden.view(len(x), -1)[:, :7] = 0
    return hidden


def tied(m, ids):
    return F.linear(m.table(ids).tanh(), m.table.weight)


def attention(cross=False, **options):
    def run(m, x):
        memory = x.flip(1)[:, :3] if cross else x
        padding = torch.arange(memory.shape[1], device=x.device) > (x[:, :1, 0] > 0) + 1
        return m.mha(x, memory, memory, key_padding_mask=padding, need_weights=cross)[0]

    return net(run, 4, 32, mha=lambda: shaken(nn.MultiheadAttention(32, 4, batch_first=True, **options)))


def resnet():
    import torchvision

    model = torchvision.models.resnet18(norm_layer=lambda channels: nn.GroupNorm(8, channels), num_classes=5)
    return model, (torch.randn(3, 3, 32, 32),)


def vit():
    import torchvision

    return shaken(torchvision.models.VisionTransformer(16, 8, 2, 2, 32, 48, num_classes=5)), (randn(3, 16, 16),)


def text_batch():
    ids = tokens(7, 50)
    mask = (torch.arange(7) < torch.tensor([7, 3, 5, 7, 2, 6])[:, None]).long()
    return ids, mask, ids.masked_fill(mask == 0, -100)


def gpt2_model(**options):
    import transformers

    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 0}
    off = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **off, **options))


def bert_model():
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    off = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=48, **sizes, **off))


def lora_model():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(gpt2_model(), config)


def language_model(build):
    def own_loss(m, ids, mask, labels):
        return m.inner(input_ids=ids, attention_mask=mask, labels=labels).loss.expand(len(ids), 1)

    return lambda: (Net(own_loss, inner=build()), text_batch())


class OldStyleCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x**3 * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * 3 * x**2 * scale, (grad * x**3).sum(0)


def packed(m, x):
    lengths = 2 + (x[:, :3, 0] > 0).sum(1)
    return m.rnn(rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))[1][0][0]


def input_gradient(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.a(x).tanh().sum(), x, create_graph=True)[0]


def scripted():
    scale = torch.jit.trace(lambda x, w: x * w, (torch.ones(1), torch.ones(1)))
    return Net(lambda m, x: scale(m.a(x), m.w), a=nn.Linear(4, 4), w=torch.randn(4)), (randn(4),)


def edited_copy(m, x):
    weight = m.a.weight.clone()
    weight.diagonal().copy_(m.d.exp())
    return F.linear(x, weight)


FAST = {
    "linear": one(linear(), 40),
    "linear, short sequence": one(linear(90, 80), 3, 90),
    "linear, long sequence": one(linear(5, 4), 30, 5),
    "conv1d": one(lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), 4, 13),
    "conv2d": one(lambda: nn.Conv2d(3, 5, (3, 2), stride=(2, 1), padding=(1, 0)), 3, 9, 8),
    "conv2d, grey": one(lambda: nn.Conv2d(1, 5, 3), 1, 9, 8),
    "conv2d, wide": one(lambda: nn.Conv2d(48, 64, 3, padding=1), 48, 2, 2),
    "conv2d, depthwise": one(lambda: nn.Conv2d(4, 8, 3, groups=4, bias=False), 4, 7, 7),
    "conv2d, same": one(lambda: nn.Conv2d(2, 3, (4, 3), padding="same", dilation=(1, 2)), 2, 7, 7),
    "conv2d, valid": one(lambda: nn.Conv2d(2, 3, 3, padding="valid"), 2, 7, 7),
    **{
        f"conv2d, {mode}": one(lambda mode=mode: nn.Conv2d(2, 3, 3, padding=2, padding_mode=mode), 2, 6, 6)
        for mode in ("reflect", "replicate", "circular")
    },
    "conv2d, channels_last": lambda: (
        nn.Sequential(conv(), nn.Tanh(), conv()).to(memory_format=torch.channels_last),
        (randn(4, 5, 6).to(memory_format=torch.channels_last),),
    ),
    "conv2d, frames": net(lambda m, x: m.conv(x.flatten(0, 1)).view(len(x), -1), 3, 4, 5, 5, conv=conv),
    "conv3d": one(lambda: nn.Conv3d(2, 4, 2, padding=1, groups=2), 2, 4, 5, 3),
    "transposed 1d": one(lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, output_padding=1, groups=2), 4, 7),
    "transposed 2d": one(lambda: nn.ConvTranspose2d(3, 2, 3, 2, dilation=2), 3, 4, 5),
    "transposed 2d, padded past the stride": one(lambda: nn.ConvTranspose2d(3, 2, 3, 1, 0, 1, dilation=2), 3, 4, 5),
    "transposed 3d": one(lambda: nn.ConvTranspose3d(2, 3, 2, 2), 2, 3, 2, 3),
    "group norm": after_conv(lambda: nn.GroupNorm(2, 4)),
    "group norm, frames": net(
        lambda m, x: m.norm(m.conv(x.flatten(0, 1))).view(len(x), -1),
        *(3, 4, 5, 5),
        conv=conv,
        norm=lambda: shaken(nn.GroupNorm(2, 4)),
    ),
    "group norm, no weights": after_conv(lambda: nn.GroupNorm(1, 4, affine=False)),
    "padded average pooling": after_conv(lambda: nn.AvgPool2d(3, 1, 1)),
    "instance norm": after_conv(lambda: nn.InstanceNorm2d(4, affine=True)),
    "batch norm, eval": after_conv(lambda: nn.BatchNorm2d(4).eval()),
    "layer norm": after_conv(lambda: nn.LayerNorm((4, 3))),
    "rms norm": after_conv(lambda: nn.RMSNorm(3, eps=1e-5)),
    "local response norm": after_conv(lambda: nn.LocalResponseNorm(2)),
    "prelu": after_conv(lambda: nn.PReLU(4)),
    "embedding": lambda: (nn.Embedding(11, 8, padding_idx=2), (tokens(9),)),
    "embedding, by frequency": lambda: (nn.Embedding(4, 8, scale_grad_by_freq=True, sparse=False), (tokens(9, 4),)),
    "embedding, tied": lambda: (Net(tied, table=nn.Embedding(90, 70)), (tokens(4, 6),)),
    "embedding, tied and small": lambda: (Net(tied, table=nn.Embedding(5, 3)), (tokens(20, 5),)),
    "embedding bag": lambda: (nn.EmbeddingBag(11, 8), (tokens(),)),
    "self-attention": attention(),
    "cross-attention": attention(cross=True, add_bias_kv=True),
    "transformer": one(lambda: nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True), 5, 16),
    "learned queries": net(
        lambda m, x: F.scaled_dot_product_attention(m.q.expand(len(x), -1, -1), x, x), 5, 8, q=lambda: torch.randn(2, 8)
    ),
    "lstm": recurrent(nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
    "lstm, projected": recurrent(nn.LSTM, proj_size=8, bias=False),
    "gru": recurrent(nn.GRU, num_layers=2),
    "rnn": recurrent(nn.RNN, nonlinearity="relu", bidirectional=True),
    "cells": net(
        lambda m, x: m.gru(m.lstm(x[:, 1], m.lstm(x[:, 0]))[0]),
        *(2, 6),
        lstm=lambda: nn.LSTMCell(6, 7),
        gru=lambda: nn.GRUCell(7, 5),
    ),
    "bilinear": net(lambda m, x: m.b(x, x.flip(1)), 5, b=lambda: nn.Bilinear(5, 5, 3)),
    "in-place residual": net(residual_in_place, 3, 40, a=linear(), b=linear()),
    "used twice or never": net(lambda m, x: m.a(m.a(x).tanh()), 40, a=linear(), unused=linear()),
    "conv used at two sizes": net(lambda m, x: m.conv(F.max_pool2d(m.conv(x), 2)), 4, 6, 6, conv=conv),
    "weight outside its module": net(lambda m, x: m.a(x).tanh() @ m.a.weight + m.a.weight[0], 40, a=linear()),
    "weight and its transpose": net(lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.T), 40, a=linear()),
    "overlapping slices": net(lambda m, x: F.linear(x, m.a.weight[:30]) * F.linear(x, m.a.weight[10:]), 40, a=linear()),
    "einsum": net(
        lambda m, x: torch.einsum("bi,ij->bj", x, m.w) * m.s.exp(),
        4,
        w=lambda: torch.randn(4, 3),
        s=lambda: torch.tensor(0.3),
    ),
    "weight returned": net(lambda m, x: m.w.exp().expand(len(x), 3) * 1, 4, w=lambda: torch.randn(3)),
    "weight standardisation": net(standardised, 4, 5, 5, conv=conv),
    "weight standardisation, wide": net(standardised, 64, 3, 3, conv=lambda: nn.Conv2d(64, 64, 3)),
    **{f"standardised, {name}": conv_with(function) for name, function in STANDARDISATIONS.items()},
    **{f"almost standardised, {name}": conv_with(function) for name, function in NEAR_MISSES.items()},
    "standardised conv": one(standardised_conv(3, 5, stride=2, padding=1), 3, 19, 18),
    "standardised conv, wide": one(standardised_conv(24, 32, padding=1), 24, 2, 3),
    "standardised conv, twice": net(lambda m, x: m.c(m.c(x).tanh()), 24, 2, 3, c=standardised_conv(24, 24, padding=1)),
    "standardised conv, and raw": net(
        lambda m, x: F.conv2d(m.c(x).tanh(), m.c.weight), 24, 3, 3, c=standardised_conv(24, 24, padding=1)
    ),
    "standardised conv, in a branch": net(
        lambda m, x: m.c(x) if x[0, 0, 0, 0] > 0 else m.c(x).tanh(), 24, 3, 3, c=standardised_conv(24, 24)
    ),
    "standardised, grouped": net(
        lambda m, x: F.conv1d(x, _standard(m.c), groups=2), 48, 4, c=lambda: nn.Conv1d(48, 64, 3, groups=2)
    ),
    "standardised, transposed": net(
        lambda m, x: F.conv_transpose2d(x, _standard(m.c)), 32, 1, 2, c=lambda: nn.ConvTranspose2d(32, 24, 3)
    ),
    "standardised linear": net(lambda m, x: F.linear(x, _standard(m.a)), 40, a=linear()),
    "standardised, in an untapped op": net(lambda m, x: x * _standard(m.a), 40, 40, a=linear()),
    "standardised, with a learned gain": net(
        lambda m, x: F.linear(x, _standard(m.a) * m.gain), 40, a=linear(), gain=lambda: torch.randn(40, 1)
    ),
    "weight edited through a view": net(edited_copy, 40, a=linear(), d=lambda: torch.randn(40)),
    "weight norm": one(lambda: parametrizations.weight_norm(nn.Linear(6, 5)), 6),
    "spectral norm": one(lambda: parametrizations.spectral_norm(nn.Linear(6, 5)).eval(), 6),
    "view after conv": net(lambda m, x: m.a(m.conv(x).view(len(x), -1)), 4, 3, 3, conv=conv, a=linear(36, 5)),
    "write through a view": net(write_through_view, 4, 3, 3, conv=conv),
    "batch mean": net(lambda m, x: m.a(x - 0.5 * x.mean(0)), 40, a=linear()),
    "tokens as rows": net(lambda m, x: m.a(x.reshape(-1, 40)).view(len(x), -1), 3, 40, a=linear()),
    "branch on data": net(lambda m, x: m.a(m.a(x)) if x[0, 0] > 0 else m.b(m.a(x)), 40, a=linear(), b=linear()),
    **{name: built_in(name) for name in ("tanh-cnn", "lean-tanh-cnn", "smooth-cnn", "mirrored-cnn")},
    "resnet-18": resnet,
    "vit": vit,
    "gpt-2": language_model(gpt2_model),
    "gpt-2, eager": language_model(lambda: gpt2_model(attn_implementation="eager")),
    "bert": language_model(bert_model),
    "lora": language_model(lora_model),
}

SLOW = {
    "checkpoint": net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False), 40, a=linear(), b=linear()),
    "reentrant checkpoint": net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True), 40, a=linear(), b=linear()),
    "old-style function": net(lambda m, x: OldStyleCube.apply(m.a(x), m.w), 40, a=linear(), w=lambda: torch.randn(40)),
    "float from data": net(lambda m, x: m.a(x) / x.abs().max().item(), 40, a=linear()),
    "boolean mask": net(lambda m, x: m.a(x) * x[x > 0].sum(), 40, a=linear()),
    "packed sequence": net(packed, 5, 4, rnn=lambda: nn.LSTM(4, 6)),
    "input gradient": net(input_gradient, 40, a=linear()),
}
if hasattr(torch.jit, "trace"):  # newer releases have no TorchScript
    SLOW["torchscript"] = scripted


def build(name):
    """(model, inputs, targets), with the same values at every call."""
    torch.manual_seed(0)
    model, inputs = (FAST | SLOW)[name]()
    return model, inputs, torch.randn(len(inputs[0]), 1)


def loss(output, target):
    """A mean over examples that gives every output element its own gradient."""
    output = output.reshape(len(target), -1)
    return (output * torch.linspace(0.5, 1.5, output.shape[1]).to(output.device) + target).sin().sum(1).mean()
