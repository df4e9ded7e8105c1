import math
from statistics import fmean

import pytest
from ray import tune

from raytrain.reporting.html.sections import key_sections
from tests.reporting.recorded import RATES, bowl, recorded

SPACE = RATES | {"optim.momentum": tune.uniform(0, 0.9), "optim.name": tune.choice(["adam", "sgd"])}


def section_of(state):
    return next((section for section in key_sections(state) if section.name == "importance"), None)


def shares(state):
    (bars,) = section_of(state).rows[0][1]
    return dict(zip(bars.layout["yaxis"]["ticktext"], bars.data[0]["x"], strict=True))


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("trials", [16, 64])
def test_keys_are_listed_by_their_effect(trials, mode):
    def cost(values):
        return bowl(values["optim.lr"], 3e-3) + 0.7 * values["optim.momentum"]

    found = shares(recorded(SPACE, cost, trials, stop=True, mode=mode))
    assert list(found) == ["optim.lr", "optim.momentum", "optim.name"]
    assert found["optim.name"] < 0.01 < found["optim.momentum"] < 0.5 < found["optim.lr"] < 1


def test_two_equal_linear_effects_share_the_variance():
    def cost(values):
        return math.log10(values["optim.lr"]) / 3 + values["optim.momentum"] / 0.9

    expected = {"optim.lr": 0.5, "optim.momentum": 0.5, "optim.name": 0}
    assert shares(recorded(SPACE, cost, 400)) == pytest.approx(expected, abs=0.06)


def test_noise_is_credited_to_no_key():
    totals = [sum(shares(recorded(SPACE, lambda values: 0, 64, seed=seed)).values()) for seed in range(10)]
    assert fmean(totals) < 0.1


def test_a_conditional_key_does_not_hide_the_key_that_it_depends_on():
    only_if = {"optim.momentum": {"optim.name": "sgd"}}
    found = shares(recorded(SPACE, lambda values: values["optim.name"] == "sgd", 32, only_if=only_if))
    assert found["optim.name"] > 0.6 and found["optim.momentum"] < 0.1


def test_a_key_with_many_options_needs_more_trials_and_ties_give_no_chart():
    space = RATES | {"model.only_while": tune.choice(list("abcdefghijkl"))}
    assert "Too few trials" in section_of(recorded(space, lambda values: 0, 16)).note
    assert section_of(recorded(SPACE, lambda values: 0, noise=0)) is None
