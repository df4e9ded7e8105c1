"""The toy as the first release trained it: its scores, and its checkpoints between two evaluations."""

import json
from pathlib import Path

import pytest
import torch

from raytrain.storage.files import File
from tests.support.driving import configured, finish

STORED = Path(__file__).with_name("checkpoints")
RUNS = json.loads((STORED / "runs.json").read_text())


def assert_scores(run, expected):
    torch.testing.assert_close([each.scores for each in run.evaluations], expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", RUNS)
def test_a_family_trains_as_it_did_and_goes_on_from_its_old_checkpoint(name):
    overrides, checkpoint = RUNS[name]["overrides"], File((STORED / f"{name}.safetensors").read_bytes())
    assert_scores(finish(configured(*overrides)), RUNS[name]["scores"])
    assert_scores(finish(configured(*overrides), checkpoint), RUNS[name]["scores"][1:])
    troubled = configured(*overrides, "model.nan_loss_at=[1]")
    assert_scores(finish(troubled, checkpoint), RUNS[name]["scores_after_rollback"])
