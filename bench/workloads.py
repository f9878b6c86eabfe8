"""The models and made-up data that the step benchmarks run on."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from dpadv.models import cnn, wide_resnet

CIFAR = (3, 32, 32)


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of one example
    cpu_batches: tuple[int, ...] = (64, 512)
    vocabulary: int = 0  # token ids if not 0, and otherwise floats in [0, 1]
    label_each_token: bool = False
    held_out: bool = False  # never used for tuning
    bf16: bool = False  # whether every side runs the model under autocast

    @property
    def is_images(self) -> bool:
        return len(self.shape) == 3

    def model(self, device: str) -> nn.Module:
        torch.manual_seed(0)
        return self.build().to(device)

    def batch(self, size: int, device: str, seed: int = 1) -> tuple[Tensor, Tensor]:
        torch.manual_seed(seed)
        shape = (size, *self.shape)
        x = torch.randint(self.vocabulary, shape) if self.vocabulary else torch.randint(256, shape) / 255
        return x.to(device), (x.roll(-1, 1) if self.label_each_token else torch.randint(10, (size,))).to(device)


class Loss(nn.Module):
    """Cross-entropy, averaged over an example's tokens first. Opacus's ghost mode switches `reduction`."""

    reduction = "mean"

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
        losses = losses.view(len(labels), -1).mean(1)
        return losses if self.reduction == "none" else losses.mean()


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def positions(x: Tensor) -> Tensor:
    """One row for each example, which Opacus needs of every embedding's input."""
    return torch.arange(x.shape[1], device=x.device).repeat(len(x), 1)


class ViT(nn.Module):
    """Made only of layers that every Opacus mode supports: no class token, and positions as an Embedding."""

    def __init__(self, width: int = 192, depth: int = 4) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, width, 4, stride=4), nn.Embedding(64, width)
        self.blocks = nn.Sequential(*(Block(width, 3) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patches(x).flatten(2).mT
        return self.head(self.blocks(tokens + self.positions(positions(tokens))).mean(1))


class GPT2(nn.Module):
    """Hugging Face's, with tied embeddings, at 4 layers of 256."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        sizes = {"vocab_size": 8192, "n_positions": 64, "n_embd": 256, "n_layer": 4, "n_head": 4}
        off = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        self.net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **off, use_cache=False))

    def forward(self, ids: Tensor) -> Tensor:
        return self.net(ids, position_ids=positions(ids)).logits


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase] = nn.LSTM) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(8192, 128), nn.Linear(128, 10)
        self.rnn = kind(128, 128, batch_first=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.rnn(self.table(ids))[0].mean(1))


def mlp(*widths: int) -> nn.Module:
    hidden = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(widths[-1], 10))


class OutOfPlaceBlock(torchvision.models.resnet.BasicBlock):
    """Without the in-place operations, which Opacus's hooks refuse."""

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (residual + (x if self.downsample is None else self.downsample(x))).relu()


def resnet18() -> nn.Module:
    model = torchvision.models.ResNet(OutOfPlaceBlock, [2, 2, 2, 2], 10, norm_layer=functools.partial(nn.GroupNorm, 32))
    model.relu.inplace = False
    return model


WORKLOADS = {
    "paper-cnn": Workload(lambda: cnn.paper_cnn(CIFAR, 10), CIFAR),
    "tanh-cnn": Workload(lambda: cnn.tanh_cnn(CIFAR, 10), CIFAR, (64, 512, 16384)),
    "deep-tanh-cnn": Workload(lambda: cnn.deep_tanh_cnn(CIFAR, 10), CIFAR, (64,)),
    "wrn-16-4": Workload(lambda: wide_resnet.wrn_16_4(CIFAR, 10), CIFAR, (64,)),
    "resnet-18": Workload(resnet18, CIFAR, (64,)),
    "mlp": Workload(lambda: mlp(3072, 512, 512), (3072,), (64, 512, 16384)),
    "vit": Workload(ViT, CIFAR, (64,)),
    "gpt-2": Workload(GPT2, (64,), (64,), vocabulary=8192, label_each_token=True),
    "lstm": Workload(Recurrent, (32,), vocabulary=8192),
    "grey-cnn": Workload(lambda: cnn.paper_cnn((1, 45, 37), 10), (1, 45, 37), (200,), held_out=True),
    "narrow-mlp": Workload(lambda: mlp(100, 64, 64, 64, 64), (100,), (100, 3000), held_out=True),
}
