"""The network of the Zig-Zag process."""

from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from .settings import RatioConfig


def embedding(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())


def _normalised_linear(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width))


class _Block(nn.Module):
    def __init__(self, width: int, time_features: int) -> None:
        super().__init__()
        self.first = _normalised_linear(width, width)
        self.time = nn.Linear(time_features, width)
        self.second = _normalised_linear(width, width)

    def forward(self, hidden: Tensor, time: Tensor) -> Tensor:
        return silu(hidden + self.second(silu(self.first(hidden)) + silu(self.time(time))))


class RatioNetwork(nn.Module):
    """Estimates p_t(-v_i | x) / p_t(v_i | x) for both signs of every coordinate's velocity."""

    def __init__(self, dim: int, config: RatioConfig) -> None:
        super().__init__()
        self.time = embedding(1, config.time_features)
        self.input = _normalised_linear(dim, config.width)
        self.blocks = nn.ModuleList(_Block(config.width, config.time_features) for _ in range(config.blocks))
        self.output = nn.Linear(config.width, 2 * dim)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """x (points, dim) and t (points,) or (1,) give (points, 2, dim)."""
        time = self.time(t[:, None])
        hidden = silu(self.input(x))
        for block in self.blocks:
            hidden = block(hidden, time)
        return softplus(self.output(hidden).float(), beta=0.2).unflatten(1, (2, -1))
