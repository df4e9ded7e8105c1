import json
import random

import pytest
import torch
from ray import tune
from scipy import stats
from torch.utils.data import DataLoader

from benchmarks.calibration import NOISES, simulated
from raytrain import Family
from raytrain.driver.confirming import judged
from raytrain.state.findings import Contender
from raytrain.state.objective import Objective
from tests.support.running import TOY, rows, state_in, sweep_here, train_here
from tests.support.toy import Toy

pytestmark = pytest.mark.in_process

LOWEST = Objective("mse", "min")


def concluded(objective=LOWEST, **objectives):
    """The first keyword is the baseline. None stands for a run that diverged."""
    baseline, *finalists = (Contender(name, values) for name, values in objectives.items())
    return judged(baseline, finalists, list(range(len(baseline.objectives))), objective)


def test_one_finalists_interval_is_that_of_a_paired_t_test():
    base, rival = [1.0, 1.4, 0.7, 1.1], [0.8, 1.1, 0.55, 0.85]
    confirmation = concluded(base=base, rival=rival)
    assert (confirmation.verdict, confirmation.chosen) == ("better", "rival")
    assert confirmation.contenders[1].interval == pytest.approx(
        stats.ttest_rel(base, rival).confidence_interval()
    )
    assert concluded(Objective("mse", "max"), base=base, rival=rival).verdict == "baseline"


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize("noise", NOISES)
def test_the_best_of_three_equals_is_rarely_called_better(noise, seeds):
    rng = random.Random(0)
    verdicts = [
        concluded(**{name: [NOISES[noise](rng) for _ in range(seeds)] for name in "abcd"}).verdict
        for _ in range(500)
    ]
    assert verdicts.count("better") / len(verdicts) <= 0.05


@pytest.mark.slow
def test_whole_sweeps_in_which_nothing_matters_rarely_end_in_better():
    verdicts = [simulated("normal", 3, seed, gain=0) for seed in range(200)]
    assert verdicts.count("better") <= 10
    assert [simulated("normal", 5, seed, gain=20) for seed in range(10)].count("better") >= 8


def test_a_finalist_that_diverges_on_a_fresh_seed_is_not_chosen():
    assert concluded(base=[5, 6], fragile=[0, None], sound=[2, 3.1]).chosen == "sound"
    assert concluded(base=[5, None], sound=[2, 3]).verdict == "unknown"
    assert concluded(base=[5, None], fragile=[None, 1]).chosen_contender.mean is None


def test_a_baseline_that_loses_one_seed_is_compared_on_the_others():
    assert concluded(base=[1, None, 1.2, 0.9], rival=[5, 0, 5.1, 5.2]).verdict == "baseline"
    assert concluded(base=[5, None, 5.2, 4.9], rival=[1, 9, 1.1, 1.2]).contenders[1].gain == pytest.approx(
        11.8 / 3
    )


def test_confirmation_retrains_the_finalists_and_prints_the_spread(tmp_path, capsys):
    space = {"optim.lr": tune.loguniform(0.04, 0.1), "train.steps": 9}
    state = sweep_here(tmp_path / "out", space, trials=6, scheduler="fifo", confirm=6)
    printed = capsys.readouterr().out
    assert "is better than the baseline by" in printed
    assert "95% interval" in printed
    assert "±" in printed
    assert printed.endswith("Recommendation: use the new values.\n")
    assert len(state.seed_runs) == 4 * 6
    assert len(rows(tmp_path / "out", "trials")) == 6
    summary = json.loads((tmp_path / "out/best/summary.json").read_text())
    assert summary["trial_id"] == state.confirmation.chosen
    alone = train_here(tmp_path / "alone", "seed=3", "train.steps=9")
    assert state.confirmation.contenders[0].objectives[2] == alone["objective"]


def test_a_lead_that_is_only_seed_luck_is_not_called_better(tmp_path):
    space = {"seed": tune.randint(10, 99), "model.only_while": tune.choice(["no effect", "none either"])}
    state = sweep_here(tmp_path, space, trials=6, confirm=2)
    assert state.ranking()[0].objective < state.baseline.objective
    assert state.confirmation.verdict == "baseline"
    assert state.winner().is_baseline


def test_a_trial_that_was_stopped_early_is_no_finalist(tmp_path, capsys):
    state = sweep_here(tmp_path, {"optim.lr": tune.choice([0.001])}, trials=2, confirm=2, scheduler="asha")
    assert state.trials[1].status == "stopped"
    assert state.winner().is_baseline
    assert "nothing to confirm" in capsys.readouterr().err


def test_finalists_differ_in_more_than_the_seed(tmp_path):
    space = {"optim.lr": tune.grid_search([0.05, 0.02]), "seed": tune.randint(0, 3)}
    state = sweep_here(tmp_path, space, "train.steps=9", scheduler="fifo", search="grid", confirm=2)
    assert [trial.segments[0].params["optim.lr"] for trial in state.finalists()] == [0.05, 0.02]
    assert state.confirmation.seeds == [3, 4]


def test_a_baseline_that_failed_in_the_sweep_has_no_weights_to_be_chosen(tmp_path):
    out, switch, space = (
        tmp_path / "out",
        tmp_path / "broken",
        {"model.raise_at": tune.choice([999]), "optim.lr": tune.choice([0.001])},
    )
    config = tmp_path / "config.yaml"
    config.write_text(f"extends: {TOY}\nmodel: {{raise_at: 9, only_while: {switch}}}")
    switch.touch()
    sweep_here(out, space, config=config, trials=2, scheduler="fifo")
    switch.unlink()
    state = sweep_here(out, space, config=config, trials=2, scheduler="fifo", confirm=3)
    assert (state.confirmation.verdict, state.confirmation.chosen) == ("baseline", "t001")
    assert (out / "best/weights.safetensors").exists()


class OwnSeed(Toy):
    def __init__(self, config, train):
        torch.manual_seed(42)
        super().__init__(config, train)

    @staticmethod
    def load_data(config):
        return {name: DataLoader(data, 8) for name, data in Toy.load_data(config).items()}

    draw = Family.draw


def test_seeds_that_change_nothing_confirm_nothing(tmp_path, capsys):
    sweep_here(
        tmp_path,
        {"optim.lr": tune.choice([0.03])},
        f"family={__name__}:OwnSeed",
        trials=2,
        scheduler="fifo",
        confirm=2,
    )
    printed = capsys.readouterr().out
    assert "The seeds changed no score" in printed and "To find out, let the seed change" in printed
    assert state_in(tmp_path).confirmation.verdict == "unknown"
