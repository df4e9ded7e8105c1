"""Optuna in two threads, each of which runs the script and reads its score from what it prints.

python -m benchmarks.peers.optuna_script TRIALS SECONDS FOLDER
"""

import re
import subprocess
import sys
from pathlib import Path

import optuna

SCRIPT = Path(__file__).parents[1] / "busy_script.py"


def main(trials: int, seconds: int) -> None:
    def objective(trial: optuna.Trial) -> float:
        rate = trial.suggest_float("lr", 1e-4, 1e-2, log=True)
        printed = subprocess.check_output([sys.executable, SCRIPT, str(rate), str(seconds)], text=True)
        return min(map(float, re.findall(r"loss (\S+)", printed)))

    optuna.create_study().optimize(objective, trials, n_jobs=2)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]))
