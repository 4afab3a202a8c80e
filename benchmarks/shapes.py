"""ResNet-50 and GPT-2 small in plain `torch.nn`, with random data. `small` makes toys of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

_SAMPLES = 1 << 15
"""No run reaches the end of an epoch, which would make a replica mode exchange early."""
_CLASSES = 1000


def _random(limit: int, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(limit, (count,), dtype=dtype, generator=torch.Generator().manual_seed(0))


def _windows(limit: int, size: int, stride: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """A row for each sample. They overlap, so that many take little memory and time to make."""
    return _random(limit, size + (_SAMPLES - 1) * stride, dtype).unfold(0, size, stride)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            _convolution(width, 4 * width, 1),
        )
        is_same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if is_same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, small: bool) -> None:
        super().__init__()
        first, depths = (4, (1, 1, 1, 1)) if small else (64, (3, 4, 6, 3))
        layers = [_convolution(3, first, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        inputs = first
        for stage, depth in enumerate(depths):
            width = first << stage
            for block in range(depth):
                layers.append(Bottleneck(inputs, width, 2 if stage and not block else 1))
                inputs = 4 * width
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, _CLASSES)
        self.layers = nn.Sequential(*layers, *head)
        # A GPU's fastest convolutions need both of these.
        self.to(memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = True

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(pixels.permute(0, 3, 1, 2) / 255)

    @staticmethod
    def data(small: bool) -> TensorDataset:
        """Bytes, as a decoder gives them, so that the host's copies do not set the pace."""
        side = 32 if small else 224
        pixels = _windows(256, side * side * 3, side * 3, torch.uint8).unflatten(1, (side, side, 3))
        return TensorDataset(pixels, _random(_CLASSES, _SAMPLES))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width)),
            *(nn.GELU("tanh"), nn.Linear(4 * width, width)),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, small: bool) -> None:
        super().__init__()
        width, heads, depth = (32, 2, 2) if small else (768, 12, 12)
        vocabulary, length = self._text(small)
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        blocks = (Block(width, heads) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        """A row of logits for each token."""
        hidden = self.blocks(self.tokens(tokens) + self.positions.weight)
        return F.linear(hidden.flatten(0, 1), self.tokens.weight)

    @classmethod
    def data(cls, small: bool) -> TensorDataset:
        vocabulary, length = cls._text(small)
        text = _windows(vocabulary, length + 1, 16)
        return TensorDataset(text[:, :-1], text[:, 1:])

    @staticmethod
    def _text(small: bool) -> tuple[int, int]:
        """The vocabulary, padded to a multiple of 64 for the tensor cores, and the context."""
        return (256, 16) if small else (50304, 1024)


SHAPES = {"ResNet-50": ResNet, "GPT-2": Gpt}
