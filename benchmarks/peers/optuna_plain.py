"""Optuna in two processes that share a journal file, each with a plainly written loop.

python -m benchmarks.peers.optuna_plain TRIALS STEPS EVALUATIONS FOLDER
"""

import multiprocessing
import sys

import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

from benchmarks.mlp import Mlp, PlainLoop, mlp_config

_PROCESSES = 2


def work(trials: int, steps: int, evaluations: int, folder: str) -> None:
    torch.set_num_threads(1)
    data = Mlp.load_data()

    def objective(trial: optuna.Trial) -> float:
        rate = trial.suggest_float("lr", 1e-4, 1e-2, log=True)
        decay = trial.suggest_categorical("decay", [0.9, 0.97, 0.99])
        loop, best = PlainLoop(Mlp(mlp_config()), data["train"], rate, [decay]), float("inf")
        for _ in range(evaluations):
            for _ in range(steps // evaluations):
                loop.step()
            trial.report(error := loop.evaluate(data["val"], decay), loop.steps)
            if error < best:
                best = error
                torch.save(loop.averages[decay], f"{folder}/{trial.number}.pt")
        return best

    storage = JournalStorage(JournalFileBackend(f"{folder}/journal"))
    optuna.create_study(study_name="peer", storage=storage, load_if_exists=True).optimize(objective, trials)


def main(trials: int, steps: int, evaluations: int, folder: str) -> None:
    with multiprocessing.get_context("fork").Pool(_PROCESSES) as pool:
        pool.starmap(work, [(trials // _PROCESSES, steps, evaluations, folder)] * _PROCESSES)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]), sys.argv[4])
