from raytrain.reporting.summary import summary_of
from raytrain.reporting.verdict import verdict
from raytrain.state import sweep_state
from tests.reporting.recorded import RATES, bowl, cut_short, recorded


def best_at(rate, **options):
    """The baseline's rate is 0.01."""
    state = recorded(RATES, lambda values: bowl(values["optim.lr"], rate), noise=0, **options)
    state.test_result = sweep_state.TestResult(state.winner().weights, None, {}, None)
    return state


def test_a_gain_is_claimed_only_over_a_finished_baseline():
    state = best_at(1e-3, stop=True)
    winner, baseline = state.winner(), state.baseline
    assert "The winner is better by" in verdict(state)[-2]
    assert summary_of(state, winner)["baseline_objective"] == baseline.objective
    cut_short(baseline, 2)
    state.status = "out_of_time"
    assert verdict(state)[-2].endswith(f"after only 8 of 36 steps, so it may yet do better than {winner.id}.")
    assert summary_of(state, winner)["baseline_objective"] is None


def test_an_unfinished_winner_says_how_far_it_came():
    state = best_at(1e-3, trials=4)
    for trial in state.trials:
        cut_short(trial, 2)
    assert f"{state.winner().id} has trained for only 8 of 36 steps." in verdict(state)
    assert summary_of(state, state.winner())["baseline_objective"] == state.baseline.objective


def test_a_winning_baseline_says_what_it_was_up_against():
    state = best_at(1e-2, trials=4)
    assert verdict(state)[-2] == "That is the baseline, with your own values: no trial beat it."
    for trial in state.trials[1:]:
        cut_short(trial, 1)
        trial.status = "stopped"
    assert (
        verdict(state)[-2]
        == "That is the baseline, with your own values: no trial beat it, but no other ran to the end."
    )
    del state.trials[1:]
    assert verdict(state)[-2] == "That is the baseline, with your own values: no other trial has a score."
