"""Sweeps through the real search, on curves whose best values a test knows."""

import random
from functools import partial

from ray import tune

from benchmarks.replay import CurvePool, CurveTrainable, replay
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.search.space import Space
from raytrain.state.objective import Objective
from raytrain.state.spec import SweepSpec
from raytrain.state.sweep_state import SweepState
from raytrain.trainables.protocol import PreflightResult

PROXY_COST = 0.05


class _SizedPool(CurvePool):
    """A curve finds the trial's size among its values, and a proxy's evaluations are cheap."""

    def _evaluated(self, trial, number, result):
        curve = self._curve
        self._curve = lambda params, number: curve(params | {"proxy": trial.proxy}, number)
        result.seconds = {"compute": 1.0 if trial.proxy is None else PROXY_COST}
        try:
            return super()._evaluated(trial, number, result)
        finally:
            self._curve = curve


def bowl(best, noise=0.002):
    """A cost that is lowest at these values. Other keys do nothing."""

    def curve(params, number):
        luck = random.Random(repr(params)).gauss(0, noise)
        return 1 + sum((params[key] - value) ** 2 for key, value in best.items()) + luck + 0.5 / number

    return curve


def sized(proxy, full):
    """The proxy's costs are lower, so a comparison across sizes would favour it."""
    return lambda params, number: (
        full(params, number) if params["proxy"] is None else proxy(params, number) - 1
    )


def replayed(curve, keys="xy", seed=0, proxies=(), state=None, watch=None, objective=None, **request):
    """Each key ranges from 0 to 1. `watch` sees the state before each evaluation."""
    rng = random.Random(seed)
    baseline = {key: rng.random() for key in keys} | {"seed": seed, "width": 256}
    run = PreflightResult(SweepSpec("train", baseline, objective or Objective("loss", "min"), "curves"), 9, 1)
    space = Space(CurveTrainable(baseline, run), {key: tune.uniform(0, 1) for key in keys}, proxies=proxies)
    job = plan_sweep(space, options := Request(**request))
    state = state or SweepState("replayed", job.spec)
    state.spec, state.status = job.spec, "running"
    # Files make a replay slow, and only the finalists need them.
    with_files = options.confirm or options.audit
    watched = partial(_watched, curve, watch, state) if watch else curve
    replay(job, watched, state, options=options if with_files else None, kind=_SizedPool)
    if not with_files:
        # Any trial that ends with weights can win.
        for trial in state.ranking()[:1]:
            trial.weights = f"weights/{trial.id}"
    state.wall_seconds = sum(trial.worker_seconds for trial in state.trials + state.seed_runs)
    return state


def _watched(curve, watch, state, params, number):
    watch(state)
    return curve(params, number)
