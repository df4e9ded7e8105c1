import numpy as np
import pytest

from raytrain.errors import RunError
from raytrain.families.flow.loading import RESOLUTION, embedded_splits
from scripts.lattice_boltzmann import simulate
from scripts.pack_flow import random_simulation


def test_an_empty_channel_has_poiseuille_flow():
    height, inflow, viscosity = 16, 0.02, 0.1
    flow = simulate(np.ones((height, 48)), inflow, viscosity)
    y = (np.arange(height) + 0.5) / height
    np.testing.assert_allclose(flow.velocity[:, :, 20] / inflow, [6 * y * (1 - y), 0 * y], atol=0.01)
    gradient = (flow.pressure[:, 25] - flow.pressure[:, 15]).mean() / 10
    assert gradient == pytest.approx(-12 * viscosity * inflow / height**2, rel=0.01)


def test_only_a_steady_flow_is_returned():
    y, x = np.indices((12, 24))
    sdf = np.hypot(x - 8, y - 6) - 2.5
    with pytest.raises(RunError, match="not steady after 150 steps"):
        simulate(sdf, 0.05, 0.02, max_steps=150)
    with np.errstate(all="ignore"), pytest.raises(RunError, match="unstable"):
        simulate(sdf, 0.4, 0.001)


def test_the_embedded_fields_are_the_solvers():
    first = embedded_splits()["val"][0]
    expected = random_simulation(np.random.default_rng(0))
    np.testing.assert_allclose(np.concatenate([first["sdf2"], first["flow2"]]), expected, atol=RESOLUTION)


@pytest.mark.slow
def test_schaefer_turek_case_2d1():
    """A cylinder at Re 20, with 10 cells per diameter. A cell is 0.01 long and the mean inflow is 0.2."""
    diameter, inflow = 10, 0.08
    y, x = np.indices((41, 220)) + 0.5
    flow = simulate(np.hypot(x - 20, y - 20) - diameter / 2, inflow, viscosity=inflow * diameter / 20)
    # The cylinder's axis runs between two rows of cells, and its surface between two columns.
    to_axis, to_surface = np.array([-1, 9, 9, -1]) / 16, np.array([15, -10, 3]) / 8
    pressure, u = to_axis @ flow.pressure[18:22] * (0.2 / inflow) ** 2, to_axis @ flow.velocity[0, 18:22]
    forward = 25 + np.argmax(u[25:] > 0)
    wake_end = np.interp(0, u[forward - 1 : forward + 1], x[0, forward - 1 : forward + 1])

    drag, lift = 2 * flow.force / (inflow**2 * diameter)
    assert drag == pytest.approx(5.5795, rel=0.01)
    assert lift == pytest.approx(0.010619, rel=0.1)
    assert to_surface @ (pressure[14:11:-1] - pressure[25:28]) == pytest.approx(0.11752, rel=0.04)
    assert (wake_end - 25) * 0.01 == pytest.approx(0.0847, rel=0.05)
