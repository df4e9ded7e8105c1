"""Simulate the flow family's embedded data: steady channel flows around random obstacles.

python -m scripts.pack_flow
"""

import numpy as np
from scipy.ndimage import distance_transform_edt

from raytrain.families.flow.loading import PACK, RESOLUTION
from scripts.lattice_boltzmann import simulate

SIMULATIONS = 400
HEIGHT, WIDTH = 32, 64
SUBCELLS = 8
MEAN_INFLOW_CELLS_PER_STEP = 0.04
REYNOLDS_ON_HEIGHT = 60
MAX_BLOCKED_SHARE = 0.55


def random_obstacles(rng: np.random.Generator) -> np.ndarray:
    """A fine mask of 1 to 3 circles, ellipses and rectangles. Lengths are in channel heights."""
    y, x = (np.indices((HEIGHT * SUBCELLS, WIDTH * SUBCELLS)) + 0.5) / (HEIGHT * SUBCELLS)
    solid = np.zeros(y.shape, bool)
    for _ in range(rng.integers(1, 4)):
        centre = complex(rng.uniform(0.4, 1.3), rng.uniform(0.2, 0.8))
        local = (x + 1j * y - centre) * np.exp(1j * rng.uniform(0, np.pi))
        a, b = rng.uniform(0.08, 0.18, 2)
        circle = abs(local) < a
        ellipse = np.hypot(local.real / a, local.imag / b) < 1
        rectangle = (abs(local.real) < a) & (abs(local.imag) < b)
        solid |= (circle, ellipse, rectangle)[rng.integers(3)]
    return solid


def random_sdf(rng: np.random.Generator) -> np.ndarray:
    solid = random_obstacles(rng)
    # A narrow gap would need speeds at which the lattice is no longer incompressible.
    while solid.reshape(len(solid), -1, 4 * SUBCELLS).any(axis=2).mean(axis=0).max() > MAX_BLOCKED_SHARE:
        solid = random_obstacles(rng)
    subcells = np.where(solid, 0.5 - distance_transform_edt(solid), distance_transform_edt(~solid) - 0.5)
    heights = subcells.reshape(HEIGHT, SUBCELLS, WIDTH, SUBCELLS).mean(axis=(1, 3)) / (HEIGHT * SUBCELLS)
    # Rounded before simulating, so that the stored outline is the simulated one.
    return np.round(heights / RESOLUTION) * RESOLUTION


def random_simulation(rng: np.random.Generator) -> np.ndarray:
    """(3, H, W): the SDF in channel heights, then u and v in units of the mean inflow."""
    sdf = random_sdf(rng)
    viscosity = MEAN_INFLOW_CELLS_PER_STEP * HEIGHT / REYNOLDS_ON_HEIGHT
    flow = simulate(sdf * HEIGHT, MEAN_INFLOW_CELLS_PER_STEP, viscosity, tolerance=3e-4)
    return np.array([sdf, *flow.velocity / MEAN_INFLOW_CELLS_PER_STEP])


def encode(fields: np.ndarray) -> np.ndarray:
    """Differences along x in units of RESOLUTION, which compress far better than the smooth fields."""
    return np.diff(np.round(fields / RESOLUTION), prepend=0).astype(np.int16)


def main() -> None:
    rng = np.random.default_rng(0)
    fields = np.array([random_simulation(rng) for _ in range(SIMULATIONS)])
    np.savez_compressed(PACK, differences=encode(fields))


if __name__ == "__main__":
    main()
