"""The three-level Pix2PixHD generator: a global network on the coarsest SDF, then two enhancers."""

from torch import Tensor, nn
from torch.nn.functional import pad

from .settings import LEVELS, FlowConfig

_GLOBAL_STRIDE = 8


class Generator(nn.Module):
    """Each enhancer refines the features of the level before it, and each level has its own output head."""

    def __init__(self, settings: FlowConfig) -> None:
        super().__init__()
        widths = [settings.width * 4, settings.width * 2, settings.width]
        width, padding = widths[0], settings.padding
        self.global_network = nn.Sequential(
            _conv(1, width, padding, kernel=7),
            *(_conv(width * factor, width * factor * 2, padding, stride=2) for factor in (1, 2, 4)),
            *(_Residual(width * 8, padding, dropout=0) for _ in range(settings.global_blocks)),
            *(_up(width * factor) for factor in (8, 4, 2)),
        )
        self.enhancers = nn.ModuleList(_Enhancer(width, settings) for width in widths[1:])
        self.heads = nn.ModuleList(_head(width, settings) for width in widths)
        # The innermost map needs 2 cells each way to be reflected, and 2 in all for BatchNorm on a lone item.
        self.min_sides = (_GLOBAL_STRIDE * (2 if padding == "reflect" else 1), _GLOBAL_STRIDE * 2)

    def forward(self, sdfs: list[Tensor]) -> list[Tensor]:
        """Scaled SDFs (B, 1, H, W) to scaled velocities (B, 2, H, W), one per level."""
        rows, columns = map(_missing_cells, sdfs[0].shape[-2:], self.min_sides)
        padded = [pad(sdfs[level], (0, columns << level, 0, rows << level), "replicate") for level in LEVELS]
        features = [self.global_network(padded[0])]
        for enhancer, sdf in zip(self.enhancers, padded[1:], strict=True):
            features.append(enhancer(sdf, features[-1]))
        return [
            head(maps)[..., : sdf.shape[-2], : sdf.shape[-1]]
            for head, maps, sdf in zip(self.heads, features, sdfs, strict=True)
        ]


def _missing_cells(side: int, min_side: int) -> int:
    return max(-side % _GLOBAL_STRIDE, min_side - side)


class _Enhancer(nn.Module):
    def __init__(self, width: int, settings: FlowConfig) -> None:
        super().__init__()
        padding = settings.padding
        self.down = nn.Sequential(
            _conv(1, width, padding, kernel=7), _conv(width, 2 * width, padding, stride=2)
        )
        blocks = (_Residual(2 * width, padding, settings.dropout) for _ in range(settings.enhancer_blocks))
        self.up = nn.Sequential(*blocks, _up(2 * width))

    def forward(self, sdf: Tensor, coarser: Tensor) -> Tensor:
        return self.up(self.down(sdf) + coarser)


class _Residual(nn.Module):
    def __init__(self, width: int, padding: str, dropout: float) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _conv(width, width, padding), nn.Dropout(dropout), _conv(width, width, padding)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def _normalised(inputs: int, outputs: int, padding: str, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, padding_mode=padding)  # type: ignore[arg-type]
    return [conv, nn.BatchNorm2d(outputs)]


def _conv(inputs: int, outputs: int, padding: str, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(*_normalised(inputs, outputs, padding, kernel, stride), nn.ReLU(inplace=True))


def _up(width: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), _conv(width, width // 2, "zeros"))


def _head(width: int, settings: FlowConfig) -> nn.Module:
    # A tanh could not reach standardised targets beyond one standard deviation.
    limit = nn.Identity() if settings.standardize else nn.Tanh()
    return nn.Sequential(*_normalised(width, 2, settings.padding, kernel=7), limit)
