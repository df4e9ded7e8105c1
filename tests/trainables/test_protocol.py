"""Something that is no family, and has no model, is swept through the `Trainable` protocol alone."""

import json
from contextlib import nullcontext

import pytest
from ray import tune

from raytrain.config.schema import ScalingConfig, WandbConfig
from raytrain.config.trees import differences
from raytrain.driver.dry_run import quote
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.errors import InputError
from raytrain.messages import StartRequest, TestRequest
from raytrain.search.schedulers.registry import NAMES
from raytrain.search.space import Space
from raytrain.state.objective import Objective
from raytrain.state.spec import SweepSpec
from raytrain.state.trial import RAW, Evaluation
from raytrain.storage.files import File
from raytrain.storage.layout import ModelFiles
from raytrain.trainables.protocol import Measurement, PreflightResult, Workload
from tests.support.running import rows, run_here

STEPS = 9


class Descent(Workload):
    """Gradient descent on x², from x = `start`. It is its own workload and its own runner."""

    is_script, has_baseline, has_checkpoints, needs_pause_check = False, True, True, False
    keeps_progress = True
    preload = __name__
    fixed_keys, derived_keys = ["start"], []
    scaling, wandb = ScalingConfig(), WandbConfig()

    def __init__(self, start=1.0):
        self.baseline = {"seed": 0, "start": start, "stride": 0.01}

    def resolve(self, params):
        return self.baseline | params

    def value_of(self, key, values):
        return self.resolve(values)[key]

    def warmup_steps(self, values):
        return 0

    def preflight(self):
        return PreflightResult(
            SweepSpec("train", self.baseline, Objective("loss", "min"), "descent"), STEPS, 1
        )

    def check_trials(self, samples, mutations, first_rung):
        self.checked = [values["stride"] for values in samples]

    def conflicts(self, old, new):
        return list(differences(old.config, new.config))

    def check_options(self, spec, confirm, refine_ema):
        pass

    def has_changed(self, spec):
        return False

    def measure(self, segment, pack_size):
        return Measurement([], STEPS, STEPS)

    def staged(self, folder):
        return nullcontext()

    def workload(self):
        return self

    def runner(self, worker):
        return self

    def local_device(self):
        return None

    def places(self, state, trial, folder):
        return []

    def rerun_files(self, state, trial):
        return {}

    def export(self, config, summary):
        return ModelFiles({}, summary)

    def release(self):
        pass

    def work(self, request, result):
        yield
        if isinstance(request, TestRequest):
            result.test = {"loss": float(request.weights.content) ** 2}
            return
        if isinstance(request, StartRequest):
            self.config = request.config
            self.step, self.x = (
                json.loads(request.checkpoint.content)
                if request.checkpoint
                else (0, self.config["start"] + self.config["seed"] / 1000)
            )
        self.step, self.x = self.step + 1, self.x * (1 - 2 * self.config["stride"])
        result.step, result.total_steps = self.step, STEPS
        result.evaluation = Evaluation(self.step, self.step, {RAW: {"loss": self.x**2}}, RAW, self.x**2, {})
        result.checkpoint = File(json.dumps([self.step, self.x]).encode())
        result.weights = File(str(self.x).encode())


def job(trials=8, scheduler="asha", start=1.0):
    return plan_sweep(
        Space(Descent(start), {"stride": tune.uniform(0.02, 0.2)}),
        Request(trials=trials, scheduler=scheduler),
    )


@pytest.mark.parametrize("scheduler", [name for name in NAMES if not name.startswith("pb")])
def test_it_is_searched_paused_confirmed_and_exported(tmp_path, scheduler):
    summary = run_here(job(scheduler=scheduler), Request(tmp_path, concurrency=2, confirm=2, no_ray=True))
    stride = max(row["stride"] for row in rows(tmp_path, "trials"))
    assert summary["params"] == {"stride": stride}
    assert summary["objective"] == summary["test"]["loss"] == pytest.approx((1 - 2 * stride) ** (2 * STEPS))
    assert summary["confirmation"]["verdict"] == "better"
    assert "stride" in (tmp_path / "report.html").read_text()


def test_it_is_checked_quoted_grown_and_refused_when_it_has_changed(tmp_path):
    options, first = Request(tmp_path, no_ray=True), job(4, "fifo")
    assert (min(first.trainable.checked), max(first.trainable.checked)) == (0.02, 0.2)
    assert "Time:   about 36 s, 1 at a time (4.0 full trainings of 9 s each)" in quote(first, options)
    run_here(first, options)
    run_here(job(6, "fifo"), options)
    assert len(rows(tmp_path, "trials")) == 6
    with pytest.raises(InputError, match="not be comparable: start"):
        run_here(job(6, "fifo", start=2.0), options)
