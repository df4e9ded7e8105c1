"""The Basic, KeyNet and DSAE encoders and decoders. Points are (y, x), from -1 to 1 inclusive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain.toolkit import require

from .settings import KeypointsConfig

# exp(-20) is 2e-9. Far smaller values become subnormal floats, on which CPUs are many times slower.
_LOWEST_EXPONENT = -20.0


def soft_argmax(maps: Tensor, temperature: Tensor | float = 1.0) -> Tensor:
    """The expected position under each map's softmax: (B, K, H, W) to (B, K, 2)."""
    # The softmax stays in float32, since bfloat16 cannot tell neighbouring pixels of a large map apart.
    weights = (maps.float().flatten(2) / temperature).softmax(-1).unflatten(2, maps.shape[2:])
    y = (weights.sum(3) * _grid(maps.shape[2], maps)).sum(2)
    x = (weights.sum(2) * _grid(maps.shape[3], maps)).sum(2)
    return torch.stack([y, x], -1)


def gaussian_maps(points: Tensor, height: int, width: int, std: Tensor | float) -> Tensor:
    """exp(-distance^2 / std^2), with no factor 2, around each point: (B, K, 2) to (B, K, H, W)."""

    def profile(centres: Tensor, size: int) -> Tensor:
        exponent = -((_grid(size, points) - centres[..., None]) / std).square()
        return exponent.clamp(min=_LOWEST_EXPONENT).exp()

    return profile(points[..., 0], height)[..., :, None] * profile(points[..., 1], width)[..., None, :]


def _grid(size: int, like: Tensor) -> Tensor:
    return torch.linspace(-1, 1, size, device=like.device)


class _Scale(nn.Module):
    """A positive number. It is learned as a logarithm, so that no learning rate carries it through zero."""

    def __init__(self, value: float, learned: bool) -> None:
        super().__init__()
        self.value = value
        self.log = nn.Parameter(torch.tensor(math.log(value))) if learned else None

    def forward(self) -> Tensor | float:
        return self.value if self.log is None else self.log.exp()


def _conv_norm_relu(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, padded: bool = True
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2 if padded else 0, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _basic_encoder(widths: Sequence[int], keypoints: int) -> list[nn.Module]:
    layers = []
    for inputs, width in pairwise(widths):
        conv, norm, relu = _conv_norm_relu(width, width)
        layers += [*_conv_norm_relu(inputs, width), conv, nn.MaxPool2d(2, padding=1), norm, relu]
    return [*layers, nn.Conv2d(widths[-1], keypoints, 1)]


def _keynet_encoder(widths: Sequence[int], keypoints: int) -> list[nn.Module]:
    layers = []
    for stage, (inputs, width) in enumerate(pairwise(widths)):
        kernel, stride = (3, 2) if stage else (7, 1)
        layers += _conv_norm_relu(inputs, width, kernel, stride) + _conv_norm_relu(width, width)
    return [*layers, nn.Conv2d(widths[-1], keypoints, 1)]


def _dsae_encoder(widths: Sequence[int], keypoints: int) -> list[nn.Module]:
    layers = []
    for stage, (inputs, width) in enumerate(pairwise([*widths, keypoints])):
        kernel, stride = (5, 1) if stage else (7, 2)
        layers += _conv_norm_relu(inputs, width, kernel, stride, padded=False)
    return layers


class _Architecture(NamedTuple):
    """How to build the encoder, and the published sizes."""

    encoder: Callable[[Sequence[int], int], list[nn.Module]]
    keypoints: int
    encoder_widths: Sequence[int]
    decoder_widths: Sequence[int]


_PUBLISHED = {
    "basic": _Architecture(_basic_encoder, 16, (32, 64, 128), (64, 32, 16)),
    "keynet": _Architecture(_keynet_encoder, 30, (32, 64, 128, 256), (256, 128, 64)),
    "dsae": _Architecture(_dsae_encoder, 16, (64, 32), ()),
}


def with_published_sizes(settings: KeypointsConfig) -> KeypointsConfig:
    """The config's sizes, or else the published ones. DSAE's decoder has no widths."""
    published = _PUBLISHED[settings.architecture]
    return replace(
        settings,
        keypoints=_keypoint_count(settings),
        encoder_widths=list(settings.encoder_widths or published.encoder_widths),
        decoder_widths=list(settings.decoder_widths or published.decoder_widths) or None,
    )


def _keypoint_count(settings: KeypointsConfig) -> int:
    return settings.keypoints or _PUBLISHED[settings.architecture].keypoints


def smallest_frame_side(settings: KeypointsConfig) -> int:
    """The fewest pixels that give feature maps 2 wide. On a map 1 wide, a keypoint cannot move."""
    stages = len(settings.encoder_widths or _PUBLISHED[settings.architecture].encoder_widths)
    return {"basic": 2, "keynet": 2 ** (stages - 1) + 1, "dsae": 8 * stages + 9}[settings.architecture]


class Encoder(nn.Module):
    """Frames (B, C, H, W) to keypoints (B, K, 2). The layers see the frames minus `offset` (C, 1, 1)."""

    offset: Tensor

    def __init__(self, settings: KeypointsConfig, offset: Tensor) -> None:
        super().__init__()
        self.register_buffer("offset", offset.clone())
        published = _PUBLISHED[settings.architecture]
        widths = [len(offset), *(settings.encoder_widths or published.encoder_widths)]
        self.layers = nn.Sequential(*published.encoder(widths, _keypoint_count(settings)))
        self.temperature = _Scale(settings.temperature, learned=settings.architecture == "dsae")

    def forward(self, frames: Tensor) -> Tensor:
        inputs = (frames - self.offset).contiguous(memory_format=torch.channels_last)
        return soft_argmax(self.layers(inputs), self.temperature())


class _HeatMaps(nn.Module):
    def __init__(self, settings: KeypointsConfig, size: Sequence[int]) -> None:
        super().__init__()
        self.height, self.width = size
        self.std = _Scale(settings.heatmap_std, learned=settings.learn_heatmap_std)

    def forward(self, points: Tensor) -> Tensor:
        maps = gaussian_maps(points, self.height, self.width, self.std())
        return maps.contiguous(memory_format=torch.channels_last)


def _basic_decoder(settings: KeypointsConfig, widths: Sequence[int]) -> list[nn.Module]:
    layers: list[nn.Module] = [_HeatMaps(settings, settings.output_pixels)]
    for inputs, width in pairwise(widths):
        layers += _conv_norm_relu(inputs, width)
    return layers


def _keynet_decoder(settings: KeypointsConfig, widths: Sequence[int]) -> list[nn.Module]:
    # Each stage doubles the size. Rounding up serves targets that the halvings do not divide.
    height, width = settings.output_pixels
    sizes = [(math.ceil(height / 2**n), math.ceil(width / 2**n)) for n in reversed(range(len(widths) - 1))]
    require(
        min(sizes[0]) >= 2,
        f"model.output_pixels {[height, width]} is too small for {len(sizes)} model.decoder_widths",
    )
    layers: list[nn.Module] = []
    for size, (inputs, outputs) in zip(sizes, pairwise(widths), strict=True):
        layers.append(nn.Upsample(size, mode="bilinear") if layers else _HeatMaps(settings, size))
        layers += _conv_norm_relu(inputs, outputs) + _conv_norm_relu(outputs, outputs)
    return layers


class Decoder(nn.Module):
    """Keypoints (B, K, 2) to images (B, C, *output_pixels): a linear output plus `offset` (C, 1, 1)."""

    offset: Tensor

    def __init__(self, settings: KeypointsConfig, offset: Tensor) -> None:
        super().__init__()
        self.register_buffer("offset", offset.clone())
        channels = len(offset)
        shape = (channels, *settings.output_pixels)
        keypoints, published = _keypoint_count(settings), _PUBLISHED[settings.architecture]
        if settings.architecture == "dsae":
            layers = [nn.Flatten(), nn.Linear(2 * keypoints, math.prod(shape)), nn.Unflatten(1, shape)]
        else:
            widths = [keypoints, *(settings.decoder_widths or published.decoder_widths)]
            build = _basic_decoder if settings.architecture == "basic" else _keynet_decoder
            layers = [*build(settings, widths), nn.Conv2d(widths[-1], channels, 1)]
        self.layers = nn.Sequential(*layers)
        self.background = nn.Parameter(torch.zeros(shape)) if settings.background_bias else 0.0

    def forward(self, points: Tensor) -> Tensor:
        return self.layers(points).float() + (self.background + self.offset)
