"""Steady channel flow around obstacles, by the lattice-Boltzmann method.

D2Q9 with the incompressible equilibrium and two relaxation times. The channel has a parabolic inflow on
the left, an open end on the right and no-slip walls, all half a cell outside the grid. Obstacles reflect
with linear interpolation, so their outlines need not follow the cells. Lengths are in cells, times in steps.
"""

from dataclasses import dataclass

import numpy as np

from raytrain.errors import RunError

_X = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
_Y = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
_OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])
_WEIGHTS = np.array([16, 4, 4, 4, 4, 1, 1, 1, 1]) / 36
_MOMENTS = np.stack([np.ones(9), _X, _Y])
_SOUND_SPEED = 3**-0.5
_CHECK_EVERY_STEPS = 100


@dataclass
class SteadyFlow:
    velocity: np.ndarray  # (2, H, W): u and v, 0 inside obstacles
    pressure: np.ndarray  # (H, W), for a density of 1
    force: np.ndarray  # (2,): drag and lift on all obstacles together


def simulate(
    sdf: np.ndarray, mean_inflow: float, viscosity: float, tolerance: float = 1e-4, max_steps: int = 40_000
) -> SteadyFlow:
    """The flow around the cells where `sdf` (H, W) is 0 or less.

    It is steady once no velocity changes by more than `tolerance` x `mean_inflow` between two checks.
    """
    height, width = sdf.shape
    streaming = _Streaming(sdf, mean_inflow)
    collision = _collision_matrix(viscosity)
    to_velocity = _MOMENTS[1:].astype(np.float32)

    # Rows 0 to 8 are the populations less their values at rest; 9 to 11 are uu, vv and uv.
    state = np.zeros((12, sdf.size), np.float32)
    populations = state[:9]
    start = _parabola(np.arange(height) + 0.5, height, mean_inflow)[:, None] * (sdf > 0)
    populations[:] = np.outer(3 * _WEIGHTS * _X, start)
    checked = np.full((2, sdf.size), np.inf)
    for step in range(max_steps):
        velocity = to_velocity @ populations
        np.square(velocity, out=state[9:11])
        np.multiply(velocity[0], velocity[1], out=state[11])
        collided = collision @ state
        streaming.move(collided, populations)
        if step % _CHECK_EVERY_STEPS == 0:
            change = np.abs(velocity - checked).max()
            if change < tolerance * mean_inflow:
                pressure = populations.sum(0).reshape(sdf.shape) * _SOUND_SPEED**2
                force = streaming.force(collided, populations)
                return SteadyFlow(velocity.reshape(2, height, width), pressure, force)
            if not np.abs(velocity).max() < _SOUND_SPEED:
                raise RunError(f"the flow became unstable by step {step}: lower the inflow")
            checked = velocity
    raise RunError(f"the flow is not steady after {max_steps} steps")


def _parabola(y: np.ndarray, height: int, mean: float) -> np.ndarray:
    return 6 * mean * y * (height - y) / height**2


def _collision_matrix(viscosity: float) -> np.ndarray:
    """(9, 12): a collision is linear in the populations and in uu, vv and uv."""
    # f_eq = w (rho + 3 c.u + 9/2 (c.u)^2 - 3/2 u.u)
    linear = np.stack([np.ones(9), 3 * _X, 3 * _Y], axis=1) @ _MOMENTS
    quadratic = np.stack([4.5 * _X**2 - 1.5, 4.5 * _Y**2 - 1.5, 9 * _X * _Y], axis=1)
    populations = np.eye(9, 12)
    excess = populations - _WEIGHTS[:, None] * np.hstack([linear, quadratic])
    even, odd = (excess + excess[_OPPOSITE]) / 2, (excess - excess[_OPPOSITE]) / 2
    # (even_time - 1/2)(odd_time - 1/2) = 3/16 puts a straight wall exactly half-way between two cells.
    even_time, odd_time = 0.5 + 3 * viscosity, 0.5 + 1 / (16 * viscosity)
    return (populations - even / even_time - odd / odd_time).astype(np.float32)


class _Streaming:
    """Where each population comes from, as indices into the flattened (9, H, W) array."""

    def __init__(self, sdf: np.ndarray, mean_inflow: float) -> None:
        height, width = sdf.shape
        self.shape, self.mean_inflow = (9, height, width), mean_inflow
        direction, y, x = np.indices(self.shape)
        dy, dx = _Y[direction], _X[direction]

        def index(direction: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
            return np.ravel_multi_index((direction, y, x), self.shape, mode="clip")

        def sdf_at(y: np.ndarray, x: np.ndarray) -> np.ndarray:
            return sdf[y.clip(0, height - 1), x.clip(0, width - 1)]

        fluid = sdf[y, x] > 0
        from_wall = (y - dy < 0) | (y - dy >= height)
        from_inlet = fluid & ~from_wall & (x - dx < 0)
        from_obstacle = fluid & ~from_wall & ~from_inlet & (sdf_at(y - dy, x - dx) <= 0)
        reflected = index(_OPPOSITE[direction], y, x)
        # Clipping the index lets the open end copy its own column.
        streamed = index(direction, y - dy, x - dx)
        self.source = np.where(~fluid | from_wall | from_inlet | from_obstacle, reflected, streamed).ravel()

        self.inlet = np.flatnonzero(from_inlet)
        push = 6 * _WEIGHTS[direction] * _parabola(y + 0.5 - dy / 2, height, mean_inflow)
        self.inlet_push = push[from_inlet].astype(np.float32)

        from_outlet = fluid & ~from_wall & (x - dx >= width)
        self.outlet = np.flatnonzero(from_outlet)
        self.outlet_rows, self.outlet_weights = (y - dy)[from_outlet], _WEIGHTS[direction][from_outlet]

        # Bouzidi's rule. The outline cuts the link at a share q of its length from the fluid cell.
        self.links = np.flatnonzero(from_obstacle)
        self.link_directions = _MOMENTS[1:, direction[from_obstacle]]
        here, there = sdf[y, x][from_obstacle], sdf_at(y - dy, x - dx)[from_obstacle]
        q = here / (here - there)
        has_fluid_behind = (y + dy >= 0) & (y + dy < height) & (sdf_at(y + dy, x + dx) > 0)
        q = np.where(has_fluid_behind[from_obstacle], q, np.maximum(q, 0.5))
        behind = index(_OPPOSITE[direction], y + dy, x + dx)[from_obstacle]
        self.partners = np.where(q < 0.5, behind, self.links)
        self.partner_shares = (1 - np.minimum(2 * q, 1 / (2 * q))).astype(np.float32)

    def move(self, collided: np.ndarray, out: np.ndarray) -> None:
        before, after = collided.reshape(-1), out.reshape(-1)
        before.take(self.source, out=after, mode="wrap")
        after[self.links] += self.partner_shares * (before[self.partners] - after[self.links])
        after[self.inlet] += self.inlet_push
        # Beyond the end the density follows the excess outflow, as in a sound wave that leaves.
        # A fixed density would reflect such waves, and they take many thousand steps to fade.
        density, u, _ = _MOMENTS @ collided.reshape(self.shape)[:, :, -1]
        beyond = (u.sum() / len(u) - self.mean_inflow) / _SOUND_SPEED
        after[self.outlet] += self.outlet_weights * (beyond - density[self.outlet_rows])

    def force(self, collided: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """The momentum that the obstacles take from the fluid in one step."""
        return -self.link_directions @ (collided.ravel()[self.source[self.links]] + moved.ravel()[self.links])
