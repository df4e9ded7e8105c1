import json
import random

import pytest
from ray import tune
from scipy import stats

from raytrain.results.record import Phase, Trial
from raytrain.search.confirming import conclude
from raytrain.training.orders import Evaluation, Objective
from tests.support.running import rows, sweep_here, train_here

LOWEST = Objective("mse", "min")


def concluded(objective=LOWEST, **objectives):
    """The first keyword is the baseline. None stands for a run that diverged."""
    runs = [
        Trial(
            f"{origin}-{seed}",
            [Phase({}, {})],
            origin=origin,
            status="diverged" if value is None else "completed",
            evaluations=[Evaluation(1, 1, {}, "raw", value, {})],
            best_index=0,
        )
        for origin, values in objectives.items()
        for seed, value in enumerate(values)
    ]
    return conclude(runs, list(range(len(runs) // len(objectives))), objective)


def test_one_finalists_interval_is_that_of_a_paired_t_test():
    base, rival = [1.0, 1.4, 0.7, 1.1], [0.8, 1.1, 0.55, 0.85]
    confirmation = concluded(base=base, rival=rival)
    assert (confirmation.verdict, confirmation.chosen) == ("better", "rival")
    assert confirmation.contenders[1].interval == pytest.approx(
        stats.ttest_rel(base, rival).confidence_interval()
    )
    assert concluded(Objective("mse", "max"), base=base, rival=rival).verdict == "baseline"


def test_the_best_of_three_equals_is_rarely_called_better():
    rng = random.Random(0)
    verdicts = [
        concluded(**{name: [rng.gauss(0, 1) for _ in range(3)] for name in "abcd"}).verdict
        for _ in range(2000)
    ]
    assert verdicts.count("better") / len(verdicts) < 0.03
    assert verdicts.count("tie") / len(verdicts) > 0.6


def test_a_finalist_that_diverges_on_a_fresh_seed_is_not_chosen():
    assert concluded(base=[5, 6], fragile=[0, None], sound=[2, 3.1]).chosen == "sound"
    assert concluded(base=[5, None], sound=[2, 3]).verdict == "unknown"
    assert concluded(base=[5, None], fragile=[None, 1]) is None


def test_fresh_seeds_are_ones_that_the_sweep_has_not_seen(tmp_path):
    record = sweep_here(tmp_path, {"seed": tune.choice([0, 2])}, trials=2, confirm=3)
    assert record.confirmation.seeds == [1, 3, 4]


def test_confirmation_retrains_the_finalists_and_prints_the_spread(tmp_path, capsys):
    space = {"optim.lr": tune.loguniform(0.04, 0.1), "train.steps": 9}
    record = sweep_here(tmp_path / "out", space, trials=6, confirm=6)
    printed = capsys.readouterr().out
    assert "is better than the baseline by" in printed
    assert "95% interval" in printed
    assert "±" in printed
    assert len(record.repeats) == 4 * 6
    assert len(rows(tmp_path / "out", "trials")) == 6
    summary = json.loads((tmp_path / "out/best/summary.json").read_text())
    assert summary["trial_id"] == summary["confirmation"]["chosen"]
    alone = train_here(tmp_path / "alone", "seed=3", "train.steps=9")
    assert record.confirmation.contenders[0].objectives[2] == alone["objective"]


def test_a_difference_that_is_only_seed_noise_is_not_called_better(tmp_path):
    record = sweep_here(tmp_path, {"seed": tune.randint(10, 99)}, trials=6, confirm=2)
    assert record.ranking()[0].objective < record.baseline.objective
    assert record.confirmation.verdict == "baseline"
    assert record.winner().is_baseline
