import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import tensor

from raytrain.families.flow.scaling import Scaling, field_statistics, outside_obstacles

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())["flow_scaling"]
INPUTS = {name: tensor(values) for name, values in GOLDEN["inputs"].items()}
PUBLISHED = {
    ("normalization", "sdf"): Scaling.min_max(tensor([-0.3092]), tensor([3.1082])),
    ("normalization", "flow"): Scaling.min_max(tensor([-0.2665, -0.4922]), tensor([1.2862, 0.5025])),
    ("standardization", "sdf"): Scaling(tensor([1.3099]), tensor([0.5772])),
    ("standardization", "flow"): Scaling(tensor([0.8940, 0.0036]), tensor([0.2452, 0.1005])),
}


@pytest.mark.parametrize(("kind", "field"), PUBLISHED)
def test_published_scalings(kind, field):
    scaling = PUBLISHED[kind, field]
    scaled = scaling(INPUTS[field])
    np.testing.assert_allclose(scaled, GOLDEN["expected"][kind][field], GOLDEN["rtol"], GOLDEN["atol"])
    torch.testing.assert_close(scaling.undo(scaled), INPUTS[field])


def test_the_mask_includes_the_outline():
    masked = outside_obstacles(INPUTS["flow"], INPUTS["sdf"])
    np.testing.assert_allclose(masked, GOLDEN["expected"]["masked_flow"], GOLDEN["rtol"], GOLDEN["atol"])


def test_statistics_of_uneven_batches_with_a_constant_channel():
    fields = 50 + torch.randn(5, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    fields[:, 1] = 0.3
    statistics = [field_statistics(batch) for batch in fields.split(3)]
    ranged, standard = (Scaling.fitted(statistics, standardize)(fields) for standardize in (False, True))
    assert ranged[:, 0].aminmax() == pytest.approx((-1, 1), abs=1e-5)
    assert torch.std_mean(standard[:, 0], correction=0) == pytest.approx((1, 0), abs=1e-5)
    assert not ranged[:, 1].any() and not standard[:, 1].any()
