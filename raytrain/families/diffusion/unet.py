"""The ADM U-Net (Dhariwal and Nichol 2021), for images of any size."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .settings import DiffusionConfig

CHANNELS_PER_HEAD = 64
# Besides the bottleneck, attention acts where images are 16 times smaller.
_ATTENTION_LEVEL = 4
# Adam moves every weight equally fast, but an offset acts alone where a layer sums over many weights.
_POSITION_GAIN = 10.0


def time_features(time: Tensor, count: int) -> Tensor:
    """(B,) to (B, count): cosines, then sines, of frequencies 10000^(-j / (count / 2))."""
    half = count // 2
    angles = time[:, None] * 10000 ** (-torch.arange(half, device=time.device) / half)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def pad_to(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Zero-pad on both sides, the odd pixel going last."""
    rows, columns = size[0] - maps.shape[2], size[1] - maps.shape[3]
    if not rows and not columns:
        return maps
    return F.pad(maps, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class PositionMap(nn.Module):
    """A learned offset for each place. Convolutions alone are slow to learn where anatomy belongs."""

    def __init__(self, width: int, size: Sequence[int]) -> None:
        super().__init__()
        self.offsets = nn.Parameter(torch.zeros(1, width, *size))

    def forward(self, maps: Tensor) -> Tensor:
        offsets: Tensor = self.offsets
        if offsets.shape[2:] != maps.shape[2:]:
            offsets = F.interpolate(offsets, maps.shape[2:], mode="bilinear")
        return maps + _POSITION_GAIN * offsets


class Attention(nn.Module):
    """Residual self-attention over the pixels of maps (B, C, H, W)."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.heads = 1 if width % CHANNELS_PER_HEAD else width // CHANNELS_PER_HEAD
        self.norm = nn.GroupNorm(groups, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = _zeroed(nn.Linear(width, width))

    def forward(self, maps: Tensor) -> Tensor:
        tokens = self.norm(maps).flatten(2).transpose(1, 2)
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return maps + self.project(mixed).transpose(1, 2).unflatten(2, maps.shape[2:])


class Block(nn.Module):
    """A residual block that the time embedding modulates, optionally followed by attention."""

    def __init__(
        self, width_in: int, width: int, settings: DiffusionConfig, resample: nn.Module | None, attend: bool
    ) -> None:
        super().__init__()
        groups = settings.norm_groups
        self.resample = resample
        self.dropout = settings.dropout
        self.norm_in = nn.GroupNorm(groups, width_in)
        self.conv_in = nn.Conv2d(width_in, width, 3, padding=1)
        self.modulation = nn.Linear(4 * settings.width, 2 * width)
        self.norm_out = nn.GroupNorm(groups, width)
        self.conv_out = _zeroed(nn.Conv2d(width, width, 3, padding=1))
        self.shortcut = nn.Identity() if width == width_in else nn.Conv2d(width_in, width, 1)
        self.attention = Attention(width, groups) if attend else nn.Identity()

    def forward(self, maps: Tensor, embedding: Tensor) -> Tensor:
        branch = F.silu(self.norm_in(maps))
        if self.resample:
            maps, branch = self.resample(maps), self.resample(branch)
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
        branch = F.silu(self.norm_out(self.conv_in(branch)) * (1 + scale) + shift)
        branch = self.conv_out(F.dropout(branch, self.dropout, self.training))
        return self.attention(self.shortcut(maps) + branch)


class UNet(nn.Module):
    """Images (B, C, H, W) and integer times (B,) to maps (B, C, H, W), which are 0 before training."""

    def __init__(self, image_shape: Sequence[int], settings: DiffusionConfig) -> None:
        super().__init__()
        width, groups = settings.width, settings.norm_groups
        self.width, self.patch_pixels = width, settings.patch_pixels
        channels = image_shape[0] * self.patch_pixels**2
        block = partial(Block, settings=settings, resample=None, attend=False)
        self.embed_time = nn.Sequential(
            nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, 4 * width), nn.SiLU()
        )
        widths = [width * multiplier for multiplier in settings.multipliers]
        skips = [widths[0]]
        self.stem = nn.Conv2d(channels, skips[0], 3, padding=1)
        patches = [math.ceil(side / self.patch_pixels) for side in image_shape[1:]]
        self.positions = PositionMap(skips[0], patches) if settings.position_map else nn.Identity()

        self.encoder = nn.ModuleList()
        for level, level_width in enumerate(widths):
            if level:
                self.encoder.append(block(skips[-1], skips[-1], resample=nn.AvgPool2d(2)))
                skips.append(skips[-1])
            for _ in range(settings.blocks_per_level):
                self.encoder.append(block(skips[-1], level_width, attend=level == _ATTENTION_LEVEL))
                skips.append(level_width)

        current = skips[-1]
        self.bottleneck = nn.ModuleList([block(current, current, attend=True), block(current, current)])

        self.decoder = nn.ModuleList()
        for level, level_width in reversed(list(enumerate(widths))):
            for _ in range(settings.blocks_per_level + 1):
                joined = current + skips.pop()
                self.decoder.append(block(joined, level_width, attend=level == _ATTENTION_LEVEL))
                current = level_width
            if level:
                self.decoder.append(block(current, current, resample=nn.Upsample(scale_factor=2)))

        self.head = nn.Sequential(
            nn.GroupNorm(groups, current), nn.SiLU(), _zeroed(nn.Conv2d(current, channels, 3, padding=1))
        )

    def forward(self, images: Tensor, time: Tensor) -> Tensor:
        height, width = images.shape[2:]
        embedding = self.embed_time(time_features(time, self.width))
        whole_patches = F.pad(images, (0, -width % self.patch_pixels, 0, -height % self.patch_pixels))
        maps = self.positions(self.stem(F.pixel_unshuffle(whole_patches, self.patch_pixels)))
        # Convolutions are about a fifth faster in this layout, and every later layer keeps it.
        maps = maps.contiguous(memory_format=torch.channels_last)
        skips = [maps]
        for block in self.encoder:
            maps = block(maps, embedding)
            skips.append(maps)
        for block in self.bottleneck:
            maps = block(maps, embedding)
        for block in self.decoder:
            if not block.resample:
                skip = skips.pop()
                maps = torch.cat([pad_to(maps, skip.shape[2:]), skip], dim=1)
            maps = block(maps, embedding)
        return F.pixel_shuffle(self.head(maps), self.patch_pixels)[:, :, :height, :width]
