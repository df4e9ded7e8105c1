from raytrain.reporting.summary import summary_of
from raytrain.reporting.verdict import findings, verdict
from raytrain.state.findings import Confirmation, Contender, TestResult
from raytrain.state.objective import Objective
from tests.reporting import replayed
from tests.reporting.recorded import RATES, bowl, cut_short, recorded


def best_at(rate, **options):
    """The baseline's rate is 0.01."""
    state = recorded(RATES, lambda values: bowl(values["optim.lr"], rate), noise=0, **options)
    state.test_result = TestResult(state.winner().weights, None, {}, None)
    return state


def last_finding(state):
    return findings(state, state.winner())[-1]


def test_a_gain_is_claimed_only_over_a_finished_baseline():
    state = best_at(1e-3, stop=True)
    winner, baseline = state.winner(), state.baseline
    assert "better by" in last_finding(state)
    assert summary_of(state, winner)["baseline_objective"] == baseline.objective
    cut_short(baseline, 2)
    state.status = "out_of_time"
    line = last_finding(state)
    assert "8 of 36 steps" in line and winner.id in line and "better by" not in line
    assert summary_of(state, winner)["baseline_objective"] is None


def test_an_unfinished_winner_says_how_far_it_came():
    state = best_at(1e-3, trials=4)
    for trial in state.trials:
        cut_short(trial, 2)
    assert any(line.startswith(state.winner().id) and "8 of 36 steps" in line for line in verdict(state))
    assert summary_of(state, state.winner())["baseline_objective"] == state.baseline.objective


def test_a_winning_baseline_says_what_it_was_up_against():
    state = best_at(1e-2, trials=4)
    contested = last_finding(state)
    for trial in state.trials[1:]:
        cut_short(trial, 1)
        trial.status = "stopped"
    uncontested = last_finding(state)
    del state.trials[1:]
    lines = [contested, uncontested, last_finding(state)]
    assert all("baseline" in line for line in lines)
    assert ["no trial beat" in line for line in lines] == [True, True, False]
    assert ["ran to the end" in line for line in lines] == [False, True, False]
    assert "no other trial has a score" in lines[2]


def line_with(state, words):
    (line,) = (line for line in verdict(state) if words in line)
    return line


def test_the_audit_says_which_trial_early_stopping_had_lost():
    state = best_at(1e-3, trials=8)
    first, second, *_, last = state.ranking()

    def audit(audited, chosen):
        state.audited, contenders = [audited.id], [Contender(chosen.id, [1.0, 1.1], 1.05, 0.05)]
        state.confirmation = Confirmation([1, 2], contenders, chosen.id, "unknown")
        return line_with(state, "Audit")

    assert "lost no better one" in audit(last, first)
    assert f"had lost {second.id} with" in audit(second, second) and "best on fresh" in audit(second, second)
    assert f"had lost {first.id} with" in audit(first, first) and "fresh" not in audit(first, first)
    assert f"though {second.id} then did better" in audit(first, second)


def test_a_gain_names_each_objective_and_the_trials_that_lose_in_none():
    state = best_at(1e-3, trials=8)
    winner, runner_up = state.ranking()[:2]
    state.spec.objective = Objective("mse", "min", [Objective("latency", "min")])
    for trial in state.trials:
        trial.best.metrics["latency"] = 2.0 if trial.is_baseline else 4.0
    line = line_with(state, "Baseline")
    assert "latency 2. The winner is better in mse by" in line and "worse in latency by 2 (100.0%)" in line
    assert line_with(state, "No trial beats the baseline in one objective without being worse")
    runner_up.best.metrics["latency"] = 1.0
    assert line_with(state, "in every objective").endswith(f": {runner_up.id}.") and winner is state.winner()


def test_the_verdict_says_whether_the_target_was_reached():
    state = best_at(1e-3, trials=12)
    state.spec.trials, state.spec.target = 40, 1.5
    assert f"after 12 of 40 trials, since {state.winner().id} had reached" in line_with(
        state, "target of 1.5"
    )
    assert not any("More trials" in line for line in verdict(state))
    state.spec.target = 0.5
    assert line_with(state, "target of 0.5").startswith("No completed trial")


def test_without_a_baseline_the_verdict_compares_with_nothing():
    state = replayed.replayed(replayed.bowl({"x": 0.3}), trials=6, train_baseline=False)
    assert not state.baseline and summary_of(state, state.winner())["baseline_objective"] is None
    assert not any(word in line.lower() for line in verdict(state) for word in ("baseline", "your values"))


def test_a_confirmation_without_a_baseline_recommends_only_among_the_finalists():
    curve = replayed.bowl({"x": 0.3}, noise=0.02)
    state = replayed.replayed(curve, trials=6, train_baseline=False, confirm=3)
    assert verdict(state)[-1] == (
        f"Recommendation: of the finalists, take {state.confirmation.chosen}. "
        "To learn whether it beats your values, sweep with a baseline."
    )
