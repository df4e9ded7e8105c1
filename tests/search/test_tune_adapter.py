"""What raytrain reads of Tune's schedulers is the same in every release of Ray that it admits."""

import pytest
from ray import tune
from ray.tune import schedulers

from raytrain.search.tune_adapter.attributes import identity_of
from tests.support.curves import job_for, play
from tests.support.running import sweep_here

RATES = {"optim.lr": tune.loguniform(1e-3, 0.3)}
# As the first release has stored them.
IDENTITIES = [
    (
        schedulers.ASHAScheduler("step", grace_period=4, max_t=36, brackets=2),
        "AsyncHyperBandScheduler(grace_period=4, max_t=36, reduction_factor=4, stop_last_trials=True, "
        "time_attr=step)",
    ),
    (
        schedulers.HyperBandScheduler(max_t=9),
        "HyperBandScheduler(eta=3, max_t_attr=9, s_max_1=3, stop_last_trials=True, "
        "time_attr=training_iteration)",
    ),
    (
        schedulers.MedianStoppingRule("step", "mse", "min", 8, min_time_slice=1),
        "MedianStoppingRule(grace_period=8, hard_stop=True, metric=mse, min_samples_required=3, "
        "min_time_slice=1, mode=min, time_attr=step, worst=inf)",
    ),
    (
        schedulers.PopulationBasedTraining("step", None, None, 4, 8, hyperparam_mutations=RATES, synch=True),
        "PopulationBasedTraining(burn_in_period=8, log_config=True, next_perturbation_sync=8, "
        "perturbation_interval=4, quantile_fraction=0.25, require_attrs=True, resample_probability=0.25,"
        " synch=True, time_attr=step)",
    ),
]


@pytest.mark.parametrize(("scheduler", "stored"), IDENTITIES, ids=lambda value: type(value).__name__)
def test_a_schedulers_identity_is_the_stored_one_whatever_a_later_ray_adds(scheduler, stored):
    assert identity_of(scheduler) == stored
    scheduler._added_later = 3
    assert identity_of(scheduler) == stored


def test_every_setting_of_ones_own_scheduler_counts():
    class Patient(schedulers.FIFOScheduler):
        def __init__(self, patience):
            self.patience = patience

    assert identity_of(Patient(3)) == "Patient(patience=3)"


def test_where_the_rungs_cannot_be_read_a_sweep_still_runs_and_resumes(tmp_path, monkeypatch, capsys):
    sweep_here(tmp_path, RATES, trials=3, scheduler="median")
    monkeypatch.setattr(
        "raytrain.search.tune_adapter.attributes._rules_of", lambda scheduler: scheduler._gone
    )
    assert len(sweep_here(tmp_path, RATES, trials=5, scheduler="median").trials) == 5
    assert "its rungs cannot be read in Ray" in capsys.readouterr().err
    assert {trial.status for trial in play(job_for(RATES, scheduler="hyperband")).trials} == {
        "completed",
        "stopped",
    }
