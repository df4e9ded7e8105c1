"""Training one config is a sweep of only the baseline."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raytrain.config.loader import shipped_file
from raytrain.config.yaml_text import parse_overrides
from raytrain.driver.run import Job, Options, run_job
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Trial
from raytrain.trainables.family.trainable import FamilyTrainable


def train(name: str | Path, overrides: Iterable[str], options: Options) -> dict[str, Any]:
    file = shipped_file(str(name), "configs", ".yaml", Path.cwd())
    trainable = FamilyTrainable(file, parse_overrides(overrides))
    run = trainable.preflight()
    trainable.check_trials([], {}, run.total_steps)
    return run_job(Job(trainable, run.spec, run, _queue), options)


def _queue(state: SweepState) -> TrialQueue:
    if not state.trials:
        state.trials.append(Trial("t000", [ConfigSegment({}, {})], is_baseline=True))
    return TrialQueue(state.trials)
