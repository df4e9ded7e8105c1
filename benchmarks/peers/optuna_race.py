"""Optuna on a script of the race. It reads each score as it is printed, and kills a trial that it prunes.

python -m benchmarks.peers.optuna_race RACER SETTING SEED, in the folder of the scripts
"""

import math
import re
import subprocess
import sys

import optuna
from optuna.samplers import GPSampler
from optuna.trial import TrialState

from benchmarks.peers.optuna_curves import SETTINGS
from benchmarks.racers import RACERS, Racer


def run_trial(study: optuna.Study, racer: Racer, reports: float) -> int | None:
    """A run that has all its `reports` is not pruned. Gives their number if it completes."""
    trial, command = study.ask(), [sys.executable, "-u", *racer.words.split()]
    for key, (low, high, _, log) in racer.space.items():
        suggest = trial.suggest_int if isinstance(low, int) else trial.suggest_float
        command.append(f"--{key}={suggest(key, low, high, log=log)}")
    costs = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        for found in filter(None, (re.search(racer.pattern, line) for line in process.stdout)):
            costs.append(float(found[1]))
            trial.report(costs[-1], len(costs))
            if not math.isfinite(costs[-1]) or (len(costs) < reports and trial.should_prune()):
                process.kill()
                break
    is_complete = process.returncode == 0
    # GPSampler learns only from completed trials, so it is given a pruned one's last score as its result.
    if costs and math.isfinite(costs[-1]) and (is_complete or isinstance(study.sampler, GPSampler)):
        study.tell(trial, costs[-1])
    else:
        study.tell(trial, state=TrialState.PRUNED)
    if is_complete:
        print(f"{trial.number} completed at step {len(costs)}: loss {costs[-1]}", file=sys.stderr)
    return len(costs) if is_complete else None


def main(name: str, setting: str, seed: str) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler, pruner = SETTINGS[setting](int(seed))
    study, reports = optuna.create_study(sampler=sampler, pruner=pruner), math.inf
    study.enqueue_trial(RACERS[name].baseline)
    while True:
        reports = run_trial(study, RACERS[name], reports) or reports


if __name__ == "__main__":
    main(*sys.argv[1:])
