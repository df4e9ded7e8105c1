from raytrain.reporting.summary import summary_of
from raytrain.reporting.verdict import verdict
from raytrain.state import findings
from tests.reporting.recorded import RATES, bowl, cut_short, recorded


def best_at(rate, **options):
    """The baseline's rate is 0.01."""
    state = recorded(RATES, lambda values: bowl(values["optim.lr"], rate), noise=0, **options)
    state.test_result = findings.TestResult(state.winner().weights, None, {}, None)
    return state


def test_a_gain_is_claimed_only_over_a_finished_baseline():
    state = best_at(1e-3, stop=True)
    winner, baseline = state.winner(), state.baseline
    assert "better by" in verdict(state)[-2]
    assert summary_of(state, winner)["baseline_objective"] == baseline.objective
    cut_short(baseline, 2)
    state.status = "out_of_time"
    line = verdict(state)[-2]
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
    contested = verdict(state)[-2]
    for trial in state.trials[1:]:
        cut_short(trial, 1)
        trial.status = "stopped"
    uncontested = verdict(state)[-2]
    del state.trials[1:]
    lines = [contested, uncontested, verdict(state)[-2]]
    assert all("baseline" in line for line in lines)
    assert ["no trial beat" in line for line in lines] == [True, True, False]
    assert ["ran to the end" in line for line in lines] == [False, True, False]
    assert "no other trial has a score" in lines[2]
