"""Errors that pass, workers that break and trials that hang, on a pool that stands in for Ray."""

import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from ray import tune

from raytrain import Sweep
from raytrain.cluster.pool import LocalPool, Silence, WorkerLost
from raytrain.driver import controller, run, winner_test
from raytrain.errors import Failure, InputError
from raytrain.state.messages import TestRequest as WinnerRequest
from raytrain.state.messages import TrainRequest, WorkerResult
from raytrain.trainables.family import runner
from tests.support.driving import result_of
from tests.support.projects import scores_in
from tests.support.running import TOY, state_in, sweep_here

SPACE = {"optim.lr": tune.loguniform(1e-3, 0.3)}
FLAKY = """
from pathlib import Path
from toy import Toy

class Flaky(Toy):
    def forward(self, batch):
        left = Path(__file__).with_name("errors")
        if self.training and self.calls == AT_CALL and (count := int(left.read_text())):
            left.write_text(str(count - 1))
            raise OSError("stale file handle")
        return super().forward(batch)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_IO_PAUSE_SECONDS", 0)
    for suffix in (".py", ".yaml"):
        shutil.copy(TOY.with_suffix(suffix), tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    sweep_here(out := tmp_path_factory.mktemp("undisturbed"), SPACE, trials=4, scheduler="fifo")
    return scores_in(out)


def sweep(project, *overrides, space=SPACE, **flags):
    sweep = Sweep(project / "toy.yaml", space, trials=4, scheduler=flags.pop("scheduler", "fifo"))
    sweep.run(*overrides, out=project / "out", **{"no_ray": True} | flags)
    return state_in(project / "out")


def flaky(project, errors, at_call):
    (project / "errors").write_text(str(errors))
    (project / "flaky.py").write_text(FLAKY.replace("AT_CALL", str(at_call)))
    return f"family={project}/flaky.py:Flaky"


def statuses(state):
    return [trial.status for trial in state.trials]


class FaultyPool(LocalPool):
    """One slot, whose worker first asks `trouble(its number, request)` for an answer. "hang" gives none."""

    def __init__(self, make_runner, trouble, spool):
        self._store = spool
        self._make_runner, self._trouble, self.workers, self._request = make_runner, trouble, 0, None
        self.replace("slot")

    def slots(self):
        return [] if self._request else ["slot"]

    def want(self, slots, pack_size=1):
        pass

    def send(self, slot, request):
        self._request, self._answer = request, self._trouble(self.workers, request)

    def receive(self, timeout_seconds):
        if not self._request or self._answer == "hang":
            return []
        request, self._request = self._request, None
        return [("slot", self._answer or result_of(self._turns(self._runner, request)))]

    def silences(self):
        silence = (
            Silence(1000.0, "  in the loader") if self._request and self._answer == "hang" else Silence(0.0)
        )
        return {"slot": silence} if self._request else {}

    def replace(self, slot):
        self._runner, self._request, self.workers = self._make_runner(), None, self.workers + 1
        return True


@pytest.fixture
def faults(monkeypatch):
    faults = SimpleNamespace(trouble=lambda worker, request: None)

    def open_pool(trainable, options, spool, stack):
        faults.pool = FaultyPool(trainable.local_runner, faults.trouble, spool)
        return faults.pool

    monkeypatch.setattr(run, "_open_pool", open_pool)
    monkeypatch.setattr(controller, "_WATCH_SECONDS", 0)
    return faults


def test_an_io_error_that_passes_changes_no_score(project, undisturbed):
    sweep(project, flaky(project, errors=2, at_call=6))
    assert (project / "errors").read_text() == "0"
    assert scores_in(project / "out") == undisturbed


def test_an_io_error_that_stays_fails_its_trial_at_the_third_try(project):
    state = sweep(project, flaky(project, errors=3, at_call=0))
    assert statuses(state) == ["failed", "completed", "completed", "completed"]
    assert state.trials[0].failure.message == "OSError: stale file handle"


@pytest.mark.parametrize(("deaths", "status"), [(4, "completed"), (5, "failed")])
def test_a_trial_outlasts_a_burst_of_four_deaths(project, faults, deaths, status):
    left = [WorkerLost("the process died", True)] * deaths
    faults.trouble = lambda worker, request: left.pop() if left and request.trial_id == "t001" else None
    assert statuses(sweep(project)) == ["completed", status, "completed", "completed"]


def test_deaths_after_a_new_checkpoint_never_fail_a_trial(project, faults, undisturbed):
    faults.trouble = lambda worker, request: (
        WorkerLost("the process died", True) if type(request) is TrainRequest else None
    )
    sweep(project)
    assert scores_in(project / "out") == undisturbed


def test_a_broken_worker_is_replaced_and_costs_no_trial(project, faults, undisturbed):
    broken = WorkerResult(failure=Failure("RuntimeError: closed", signature="closed"))
    faults.trouble = lambda worker, request: broken if worker == 1 and request.trial_id != "t000" else None
    sweep(project)
    assert scores_in(project / "out") == undisturbed
    assert faults.pool.workers == 2


def test_an_error_that_follows_its_trial_to_a_fresh_worker_is_its_own(project, faults, capsys):
    bug, met = WorkerResult(failure=Failure("KeyError: 1", signature="bug")), Counter()

    def trouble(worker, request):
        met[request.trial_id] += 1
        return bug if request.trial_id in ("t001", "t003") else None

    faults.trouble = trouble
    assert statuses(sweep(project)) == ["completed", "failed", "completed", "failed"]
    assert (met["t001"], met["t003"], faults.pool.workers) == (2, 1, 2)
    assert "2 of 4 trials failed, so much of the search was lost" in capsys.readouterr().out


def test_a_silent_trial_is_failed_with_its_stack(project, faults, capsys):
    faults.trouble = lambda worker, request: "hang" if request.trial_id == "t001" else None
    state = sweep(project, no_ray=False, trial_timeout="10m")
    assert statuses(state) == ["completed", "failed", "completed", "completed"]
    assert state.trials[1].failure.message == "it was silent for over 10.0 min (--trial-timeout)"
    assert "t001 was last seen at:\n  in the loader" in capsys.readouterr().err


def test_the_time_budget_holds_against_a_silent_trial_which_a_resume_then_trains(
    project, faults, undisturbed, monkeypatch, capsys
):
    def trouble(worker, request):
        if request.trial_id != "t001":
            return None
        monkeypatch.setattr(run.StopCondition, "must_stop", lambda self: not faults.is_mended)
        return "hang"

    faults.trouble, faults.is_mended = trouble, False
    monkeypatch.setattr(run.StopCondition, "grace_is_over", lambda self: self.must_stop())
    state = sweep(project, time_budget="1h")
    assert (state.status, statuses(state), state.winner().id) == (
        "out_of_time",
        ["completed", "running"],
        "t000",
    )
    printed = capsys.readouterr().err
    assert "t001 has been silent for 16.7 min, and was last seen at:\n  in the loader" in printed
    assert "t001 did not stop in time" in printed
    faults.trouble, faults.is_mended = lambda worker, request: None, True
    sweep(project)
    assert scores_in(project / "out") == undisturbed


IO_ERROR = WorkerResult(failure=Failure("OSError: stale"), is_io_error=True)


@pytest.mark.parametrize(
    ("answers", "warning"),
    [
        ([IO_ERROR] * 2, None),
        ([IO_ERROR] * 3, "OSError: stale"),
        ([WorkerLost("the process died", True)] * 3, "not tested: the process died"),
        (["hang"], "a worker has been silent for 16.7 min"),
    ],
)
def test_a_winner_that_could_not_be_scored_again_is_marked_until_it_is(
    project, faults, monkeypatch, capsys, answers, warning
):
    def trouble(worker, request):
        if isinstance(request, WinnerRequest) and answers:
            # The budget ends only once the test is under way.
            monkeypatch.setattr(run.StopCondition, "must_stop", lambda self: answers == [] and bool(warning))
            return answers.pop()
        return None

    faults.trouble = trouble
    monkeypatch.setattr(winner_test, "LATE_SECONDS", 0)
    assert (sweep(project).test_result is None) == bool(warning)
    out, err = capsys.readouterr()
    assert ("has not been scored again" in out) == bool(warning) and (warning or "") in err
    monkeypatch.setattr(run.StopCondition, "must_stop", lambda self: False)
    assert sweep(project).test_result.test
    assert "has not been scored again" not in capsys.readouterr().out


def test_without_reuse_each_trial_has_a_worker_of_its_own(project, faults):
    served = set()
    faults.trouble = lambda worker, request: served.add((worker, request.trial_id))
    state = sweep(project, "scaling.reuse_workers=false")
    assert served == {(1, "t000"), (2, "t001"), (3, "t002"), (4, "t003"), (5, state.winner().id), (5, "t000")}


@pytest.mark.parametrize("scheduler", ["fifo", "asha", "median", "hyperband"])
def test_a_mended_bug_needs_consent_and_its_trials_then_run_again(project, scheduler, capsys):
    space, toy = SPACE | {"model.raise_at": tune.grid_search([None, 3])}, project / "toy.py"
    failed = [trial.id for trial in sweep(project, space=space, scheduler=scheduler).trials if trial.failure]
    assert failed
    toy.write_text(toy.read_text().replace('raise ZeroDivisionError("the toy broke")', "pass"))
    with pytest.raises(InputError, match=r"your code has changed.*--accept-changes"):
        sweep(project, space=space, scheduler=scheduler, retry_failed=True)
    state = sweep(project, space=space, scheduler=scheduler, retry_failed=True, accept_changes=True)
    assert all(trial.evaluations and not trial.failure for trial in state.trials if trial.id in failed)
    assert "may not be comparable: after 4 trials, your code has changed." in capsys.readouterr().out
    assert sweep(project, space=space, scheduler=scheduler).trials == state.trials


def test_a_trial_that_failed_as_it_was_drawn_runs_again_with_its_whole_settings(project):
    broken = set()

    def decay(config):
        assert config["optim"]["lr"] not in broken
        return 10 * config["optim"]["lr"]

    space = {"optim.lr": tune.grid_search([0.02, 0.03, 0.04]), "optim.weight_decay": tune.sample_from(decay)}
    sweep_here(project / "undisturbed", space, config=project / "toy.yaml", scheduler="fifo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            run,
            "_open_pool",
            lambda *given: broken.add(0.04) or LocalPool(given[0].local_runner, given[2]),
        )
        assert statuses(sweep(project, space=space)).count("failed") == 1
    broken.clear()
    sweep(project, space=space, retry_failed=True)
    assert scores_in(project / "out") == scores_in(project / "undisturbed")


def test_other_settings_are_refused_even_with_consent(project):
    sweep(project)
    with pytest.raises(InputError, match=r"train.batch_size.*Undo that, or choose another --out"):
        sweep(project, "train.batch_size=4", accept_changes=True)


def test_a_timeout_needs_a_process_to_end(tmp_path):
    with pytest.raises(InputError, match="--trial-timeout needs Ray"):
        Sweep(TOY, {"optim.lr": tune.choice([0.01])}).run(out=tmp_path, no_ray=True, trial_timeout=1)
