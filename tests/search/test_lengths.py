"""What the completed trials show of the other trials' lengths."""

import math
import random

import pytest

from raytrain.search.curve_model.lengths import Lengths


def after(*runs):
    """Gives a function from a trial's values to its expected length, and whether that is sure."""
    lengths = Lengths(0)
    for number, (params, evaluations) in enumerate(runs):
        lengths.add(str(number), params)
        lengths.learn(str(number), evaluations)

    def expected(**params):
        lengths.add(name := str(params), params)
        return lengths[name].evaluations, lengths[name].is_sure

    return expected


def test_two_equal_runs_settle_the_keys_in_which_they_differ():
    first, second = {"lr": 0.1, "n": 3, "kind": "a"}, {"lr": 0.2, "n": 3, "kind": "a"}
    assert after()(**first) == (0, False)
    assert after((first, 20))(**second) == (20, False)
    expected = after((first, 20), (second, 20))
    assert expected(lr=0.5, n=3, kind="a") == (20, True)
    assert expected(lr=0.5, n=4, kind="a") == expected(lr=0.5, n=3, kind="b") == (20, False)


def test_a_key_whose_value_is_the_first_length_is_the_first_guess():
    assert after(({"width": 64, "epochs": 10}, 10))(width=32, epochs=80) == (80, False)


def test_keys_that_cancel_out_settle_nothing():
    expected = after(({"epochs": 2, "batch": 16}, 50), ({"epochs": 4, "batch": 32}, 50))
    assert expected(epochs=4, batch=16) == (50, False)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "length",
    [
        lambda p: 7,
        lambda p: p["epochs"],
        lambda p: p["epochs"] + 1,
        lambda p: p["epochs"] * math.ceil(5000 / p["batch"]),
    ],
)
def test_a_few_runs_show_a_rule(length, seed):
    rng = random.Random(seed)
    points = [
        {"lr": rng.random(), "epochs": rng.randint(2, 40), "batch": 2 ** rng.randint(4, 8)} for _ in range(30)
    ]
    expected = after(*((params, length(params)) for params in points[:8]))
    assert [expected(**p) for p in points] == [(pytest.approx(length(p), rel=0.1), True) for p in points]


def test_without_a_rule_a_run_is_as_long_as_the_next_longer_and_unsure_beyond_the_longest():
    expected = after(({"lr": 0.3}, 6), ({"lr": 0.01}, 31), ({"lr": 0.1}, 11))
    found = [expected(lr=lr) for lr in (0.9, 0.2, 0.05, 0.001)]
    assert found == [(6, True), (11, True), (31, True), (31, False)]


def test_an_option_may_set_the_length():
    expected = after(
        *(({"kind": kind, "lr": lr}, len(kind)) for kind in ("ab", "abcde") for lr in (0.1, 0.2))
    )
    assert [expected(kind=kind, lr=0.3) for kind in ("ab", "abcde", "x")] == [
        (2, True),
        (5, True),
        (5, False),
    ]
