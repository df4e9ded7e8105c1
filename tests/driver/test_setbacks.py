"""Errors that pass, processes that die and trials that hang."""

import shutil
from types import SimpleNamespace

import pytest
from ray import tune

from raytrain import Sweep
from raytrain.cluster.pool import LocalPool
from raytrain.driver import run
from raytrain.errors import Failure, InputError
from raytrain.messages import FirstRequest, TrainRequest, WorkerLost, WorkerResult
from raytrain.messages import TestRequest as WinnerRequest
from raytrain.search.search_queue import SearchQueue
from raytrain.trainables.family import runner
from raytrain.trials import host
from tests.support.projects import scores_in
from tests.support.running import TOY, state_in, sweep_here

SPACE = {"optim.lr": tune.loguniform(1e-3, 0.3)}
FLAKY = """
from pathlib import Path
from toy import Toy

class Flaky(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        # The steps that try a checkpoint before the sweep are never captured.
        self.is_trial = config.train.capture is not False

    def forward(self, batch):
        left = Path(__file__).with_name("errors")
        if self.is_trial and self.training and self.calls == AT_CALL and (count := int(left.read_text())):
            left.write_text(str(count - 1))
            raise OSError("stale file handle")
        return super().forward(batch)
"""
UNRULY = """
import ctypes, os, time
from pathlib import Path
from toy import Toy

class Unruly(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.is_unruly = config.seed == 1 and not Path(__file__).with_name("mended").exists()

    def forward(self, batch):
        if self.training and self.is_unruly and self.calls == 2:
            print("about to go wrong", end="")
            TROUBLE
        return super().forward(batch)
"""
SEEDS = {"seed": tune.randint(0, 4)}


@pytest.fixture
def project(tmp_path, children):
    children.setattr(runner, "_IO_PAUSE_SECONDS", 0)
    for suffix in (".py", ".yaml"):
        shutil.copy(TOY.with_suffix(suffix), tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    sweep_here(out := tmp_path_factory.mktemp("undisturbed"), SPACE, trials=4, scheduler="fifo")
    return scores_in(out)


def sweep(project, *overrides, space=SPACE, **flags):
    search = "grid" if space is SEEDS else None
    sweep = Sweep(
        project / "toy.yaml", space, trials=4, scheduler=flags.pop("scheduler", "fifo"), search=search
    )
    sweep.run(*overrides, out=project / "out", **{"no_ray": True} | flags)
    return state_in(project / "out")


def flaky(project, errors, at_call):
    (project / "errors").write_text(str(errors))
    (project / "flaky.py").write_text(FLAKY.replace("AT_CALL", str(at_call)))
    return f"family={project}/flaky.py:Flaky"


def statuses(state):
    return [trial.status for trial in state.trials]


def unruly(project, trouble):
    (project / "unruly.py").write_text(UNRULY.replace("TROUBLE", trouble))
    return f"family={project}/unruly.py:Unruly"


@pytest.fixture
def faults(monkeypatch):
    """`trouble(request)` may give an answer in the place of the trial's."""
    faults, post = SimpleNamespace(trouble=lambda request: None), LocalPool._post

    def posting(pool, slot, message):
        if answer := isinstance(message, FirstRequest | TrainRequest) and faults.trouble(message):
            return pool._put(slot, answer)
        return post(pool, slot, message)

    monkeypatch.setattr(LocalPool, "_post", posting)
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
    faults.trouble = lambda request: left.pop() if left and request.trial_id == "t001" else None
    assert statuses(sweep(project)) == ["completed", status, "completed", "completed"]


def test_deaths_after_a_new_checkpoint_never_fail_a_trial(project, faults, undisturbed, monkeypatch):
    faults.trouble = lambda request: (
        WorkerLost("the process died", True) if type(request) is TrainRequest else None
    )
    monkeypatch.setattr(SearchQueue, "wait_at", lambda queue, trial: 0)
    sweep(project)
    assert scores_in(project / "out") == undisturbed


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("ctypes.string_at(0)", "of the signal SIGSEGV"), ("os._exit(3)", "with exit status 3")],
)
def test_a_trial_that_crashes_fails_alone_and_its_log_has_its_last_words(project, capsys, trouble, cause):
    state = sweep(project, unruly(project, trouble), space=SEEDS, concurrency=2)
    assert statuses(state) == ["completed", "failed", "completed", "completed"]
    assert state.trials[1].failure.message == f"5 times in a row, its process died {cause}"
    assert (f"in forward\n    {trouble}" in capsys.readouterr().err) == ("SIGSEGV" in cause)
    assert "about to go wrong" in (project / "out/trials/t001/log.txt").read_text()


def test_a_bug_is_met_once_in_each_trial(project, capsys):
    state = sweep(project, unruly(project, "{}[1]"), space=SEEDS)
    assert state.trials[1].failure.message == "KeyError: 1"
    assert capsys.readouterr().out.count("about to go wrong") == 1


@pytest.mark.parametrize("trouble", ["time.sleep(3600)", "ctypes.PyDLL(None).sleep(3600)"])
def test_a_silent_trial_is_failed_with_its_stack_even_if_it_holds_pythons_lock(project, capsys, trouble):
    state = sweep(project, unruly(project, trouble), space=SEEDS, trial_timeout=3)
    assert statuses(state) == ["completed", "failed", "completed", "completed"]
    assert state.trials[1].failure.message == "it was silent for over 3 s (--trial-timeout)"
    assert f"in forward\n    {trouble}" in capsys.readouterr().err.partition("t001 was last seen at:")[2]


def test_the_time_budget_holds_against_a_silent_trial_which_a_resume_then_trains(
    project, monkeypatch, capsys
):
    family, log = unruly(project, "time.sleep(3600)"), []
    with monkeypatch.context() as patch:
        patch.setattr(host, "SILENT_SECONDS", 2)
        patch.setattr(
            run.StopCondition,
            "must_stop",
            lambda self: log.append(capsys.readouterr().err) or "has been" in "".join(log),
        )
        patch.setattr(run.StopCondition, "grace_is_over", lambda self: self.must_stop())
        state = sweep(project, family, space=SEEDS, time_budget="1h")
    assert (state.status, statuses(state)) == ("out_of_time", ["completed", "running"])
    assert state.test_result.test
    log.append(capsys.readouterr().err)
    for warning in ("t001 has been silent for", "t001 did not stop in time: it has been silent for"):
        assert "time.sleep(3600)" in "".join(log).partition(warning)[2]
    (project / "mended").touch()
    sweep(project, family, space=SEEDS)
    sweep_here(project / "undisturbed", SEEDS, scheduler="fifo", search="grid")
    assert scores_in(project / "out") == scores_in(project / "undisturbed")


IO_ERROR = WorkerResult(failure=Failure("OSError: stale"), is_io_error=True)


@pytest.mark.parametrize(
    ("answers", "warning"),
    [
        ([IO_ERROR] * 2, None),
        ([IO_ERROR] * 3, "OSError: stale"),
        ([WorkerLost("the process died", True)] * 3, "not tested: the process died"),
        ([WorkerLost("it was silent", True, is_timeout=True)], "not tested: it was silent"),
    ],
)
def test_a_winner_that_could_not_be_scored_again_is_marked_until_it_is(
    project, faults, capsys, answers, warning
):
    faults.trouble = lambda request: isinstance(request, WinnerRequest) and answers and answers.pop()
    assert (sweep(project).test_result is None) == bool(warning)
    out, err = capsys.readouterr()
    assert ("has not been scored again" in out) == bool(warning) and (warning or "") in err
    assert sweep(project).test_result.test
    assert "has not been scored again" not in capsys.readouterr().out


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
            run, "_open_pool", lambda *given, opened=run._open_pool: broken.add(0.04) or opened(*given)
        )
        assert statuses(sweep(project, space=space)).count("failed") == 1
    broken.clear()
    sweep(project, space=space, retry_failed=True)
    assert scores_in(project / "out") == scores_in(project / "undisturbed")


def test_other_settings_are_refused_even_with_consent(project):
    sweep(project)
    with pytest.raises(InputError, match=r"train.batch_size.*Undo that, or choose another --out"):
        sweep(project, "train.batch_size=4", accept_changes=True)
