import pytest
from ray import tune

# A trial with a high x lags, and its next report, which comes as it is told to stop, is a NaN.
SOURCE = """
x = float(sys.argv[1])
def leave(*details):
    print("loss nan", flush=True)
    os._exit(0)
signal.signal(signal.SIGTERM, leave)
for step in range(1, 10):
    print("loss", x + 1 / step, flush=True)
    time.sleep(5 if x > 5 else 0)
"""


@pytest.mark.parametrize("scheduler", ["median", "asha"], ids=["stopped", "paused"])
def test_a_nan_that_comes_as_a_trial_is_stopped_counts_as_divergence(sweep, scheduler):
    space, settings = {"x": tune.grid_search([1, 2, 3, 4, 9, 0.5])}, {"pattern": r"loss (\S+)"}
    for _ in ("run", "resume"):
        state = sweep(SOURCE, "{x}", space, scheduler=scheduler, **settings)
        (trial,) = (trial for trial in state.trials if trial.segments[0].params["x"] == 9)
        assert (trial.status, trial.objective) == ("diverged", None) and "nan" in trial.failure.message
        assert state.winner().segments[0].params["x"] == 0.5
