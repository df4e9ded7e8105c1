"""A sweep on made-up learning curves: the real controller, schedulers and searchers, and no training."""

import itertools
import json
import math

from benchmarks.replay import CurveScript, Done, replay
from raytrain import Sweep
from raytrain.config.typed import build
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.search.space import Space
from raytrain.state.objective import Objective
from raytrain.state.sweep_state import SweepState
from tests.support.running import TOY, job_of


def bowl(params, number):
    """Best at a rate of 0.03, and falling with each evaluation."""
    return math.log10(params["optim.lr"] / 0.03) ** 2 + 1 / number


def job_for(space, overrides=None, **sweep):
    return job_of(Sweep(TOY, space, **sweep), overrides)


def script_job(
    space, length=lambda params: 9, keeps_progress=False, start_up_seconds=0, score="last", seed=0, **request
):
    """A script without a baseline, each of whose evaluations takes a second."""
    objective = Objective("loss", "min", score=score)
    script = CurveScript({"seed": seed}, objective, length, keeps_progress, start_up_seconds)
    script.has_baseline = False
    return plan_sweep(Space(script, space), Request(**request))


def reopened(state, job):
    """The state as another process would read it, under the job's spec."""
    stored = build(SweepState, json.loads(state.to_json()))
    stored.spec = job.spec
    return stored


def play(job, curve=bowl, state=None, slots=1, evaluations=math.inf):
    """Run until the sweep ends, or for so many evaluations. A curve that gives NaN diverges."""
    count = itertools.count()

    def limited(params, number):
        if next(count) >= evaluations:
            raise Done
        return curve(params, number)

    return replay(job, limited, state, slots)


def fates(state):
    return [(trial.id, trial.status, trial.step, trial.segments) for trial in state.trials]
