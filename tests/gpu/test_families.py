"""Every built-in family and example, through all that a user does with it."""

import math
import re

import pytest
import torch
from ray import tune

from raytrain.data.containers import leaves
from raytrain.model.inference import evaluate, predict
from raytrain.model.lookup import BUILT_IN
from tests.support.driving import configured, finish, trained
from tests.support.gpus import GPU, IS_SIMULATED, needs_simulation
from tests.support.running import ROOT, sweep_here

EXAMPLES = ("gpt", "gan", "stream", "lora")
SHORT = "train={steps: 8, epochs: null, eval_every_steps: 4, eval_every_epochs: null}"
# A real GPU's kernels may add in another order each time, which Adam enlarges.
TOLERANCE = {"rtol": 0, "atol": 0} if IS_SIMULATED else {"rtol": 0.05, "atol": 0.02}


@pytest.fixture
def config(request, examples, monkeypatch):
    if request.param == "lora":
        request.getfixturevalue("hub")
        if IS_SIMULATED:
            # transformers would look for kernels of a device that it does not know.
            monkeypatch.setenv("USE_HUB_KERNELS", "0")
    if request.param in EXAMPLES:
        return examples / request.param / "config.yaml"
    return ROOT / f"tests/families/{request.param}/tiny.yaml"


@pytest.mark.parametrize("config", [*BUILT_IN, *EXAMPLES], indirect=True)
def test_a_pause_changes_nothing(config):
    config = configured(SHORT, config=config)
    whole = finish(config, ranks=GPU)
    resumed = finish(config, finish(config, until=4, ranks=GPU).last.checkpoint, ranks=GPU)
    torch.testing.assert_close(
        resumed.evaluations[-1].objective, whole.evaluations[-1].objective, **TOLERANCE
    )


@pytest.mark.parametrize("config", [*BUILT_IN, *EXAMPLES], indirect=True)
def test_a_pack_gives_a_model_that_is_scored_and_predicts(config, tmp_path, capsys):
    space = {"optim.lr": tune.grid_search([1e-4, 3e-4])}
    state = sweep_here(tmp_path / "out", space, SHORT, config=config, concurrency=3, scheduler="fifo")
    assert {trial.status for trial in state.trials} == {"completed"}
    assert not re.search("figures of|a pause would", printed := capsys.readouterr().err)
    # The batches of these two come from loader workers, or keep changing in shape.
    assert "of a pack go back" not in printed or config.parent.name in ("stream", "lora")
    scored = evaluate(tmp_path / "out/best", [], "val")["objective"]
    assert math.isclose(scored, state.winner().objective, rel_tol=1e-3)
    if "def predict" in (
        config.with_name("family.py").read_text() if config.stem == "config" else "def predict"
    ):
        assert predict(tmp_path / "out/best", [], tmp_path / "predicted")


@needs_simulation
@pytest.mark.parametrize("config", [*BUILT_IN, "gpt", "gan"], indirect=True)
def test_a_step_never_waits_and_uploads_only_its_batch_and_the_shares_of_its_averages(config):
    from tests.support.simulated_gpu.card import COUNTS

    trainer = trained(configured(SHORT, config=config), steps=2, ranks=GPU)
    tensors = leaves([piece.batch for piece in trainer.setup.loader.host_batches(2)])
    COUNTS.clear()
    trainer.queue_step()
    dtypes = {tensor.dtype for tensor in trainer.state.ema.state().values()}
    assert COUNTS["waits"] == 0
    assert COUNTS["uploads"] <= sum(map(torch.is_tensor, tensors)) + len(dtypes)
