"""A script's trial that is paused or interrupted, and starts again."""

import pytest
from ray import tune

from benchmarks.replay import Done
from raytrain import Sweep
from raytrain.driver import controller
from raytrain.errors import Failure, InputError
from raytrain.messages import StartRequest, WorkerResult
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.state_file import write_state
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Trial
from raytrain.stopping import StopCondition
from raytrain.storage.folder import Folder
from tests.driver.scripted import report, run_script, script_job
from tests.support.curves import reopened
from tests.support.running import TOY

ONE = {"x": tune.grid_search([1])}


class PausesOnce(TrialQueue):
    """Pauses its one trial at the third evaluation, and asks to hear of each."""

    def __init__(self, state):
        state.trials = state.trials or [Trial("t000", [ConfigSegment({"x": 1}, {"x": 1})])]
        super().__init__(state.trials)
        self._is_paused = False

    def evaluated(self, trial, may_stop=True):
        self._is_paused = len(trial.evaluations) == 3

    def may_train(self, trial):
        return not self._is_paused

    def next_trial(self, training):
        self._is_paused &= bool(training)
        return super().next_trial(training)

    def wait_at(self, trial):
        return 0


def losses(evaluations):
    return [each.objective for each in evaluations]


def test_a_paused_script_starts_again_and_scores_the_run_whose_files_it_keeps():
    runs = {1: [0.1, 0.1, 0.1, 0.1], 2: [5, 4, 3, 2, 1]}
    state, pool = run_script(script_job(ONE), lambda config, start: runs[start], queue=PausesOnce)
    (trial,) = state.trials
    assert (trial.status, trial.objective, trial.weights, trial.step) == ("completed", 1, "t000-2", 5)
    assert (losses(trial.evaluations), losses(trial.curve)) == ([0.1, 0.1, 0.1, 2, 1], runs[2])
    assert [each.wait_at for each in pool.requests if isinstance(each, StartRequest)] == [0, 4]


@pytest.mark.parametrize("numbers", [[1, 2, 3, 4, 5, 6, 7, 8], [4, 8], [1, 2]])
def test_the_scheduler_hears_only_higher_numbers_however_the_next_run_is_thinned(numbers):
    runs = {1: [report(n, 0.1) for n in (2, 4, 6, 8)], 2: [report(n, 10 - n) for n in numbers]}
    (trial,) = run_script(script_job(ONE), lambda config, start: runs[start], queue=PausesOnce)[0].trials
    assert [each.number for each in trial.evaluations] == [2, 4, 6, *(n for n in numbers if n > 6)]
    assert (trial.status, trial.objective) == ("completed", 10 - numbers[-1])


@pytest.mark.parametrize(("is_killed", "expected"), [(True, (1, None)), (False, (9, "t000-2"))])
def test_a_trial_that_is_catching_up_keeps_its_score_until_its_files_are_replaced(is_killed, expected):
    stop, job = StopCondition(0), script_job(ONE)

    def script(config, start):
        yield from [3, 2, 1] if start == 1 else [10]
        if is_killed:
            raise Done
        stop.interrupt()
        yield 9

    state = reopened(run_script(job, script, stop=stop, queue=PausesOnce)[0], job)
    (trial,) = state.trials
    assert trial.status == "running" and (trial.objective, trial.weights) == expected
    run_script(job, lambda config, start: [8, 7, 6, 5], state, queue=PausesOnce)
    assert (trial.status, losses(trial.curve)) == ("completed", [8, 7, 6, 5])


def test_a_script_that_has_exited_is_not_paused():
    reports = [report(number, 1 / number, has_exited=True) for number in range(1, 6)]
    state, pool = run_script(script_job(ONE), lambda config, start: reports, queue=PausesOnce)
    assert (state.trials[0].status, state.trials[0].objective, pool.starts["t000"]) == ("completed", 0.2, 1)


@pytest.mark.parametrize("ending", [{"is_complete": True}, {"failure": Failure("it got SIGTERM")}])
@pytest.mark.parametrize("driver_knows", [False, True])
def test_a_signal_to_the_whole_job_neither_completes_nor_fails_a_trial(ending, driver_knows, monkeypatch):
    monkeypatch.setattr(controller, "_SIGNAL_SECONDS", 0)
    stop, job = StopCondition(0), script_job(ONE)

    def script(config, start):
        yield from [3, 2]
        if start == 1:
            if driver_knows:
                stop.interrupt()
            yield WorkerResult(2, has_exited=True, is_interrupted=True, **ending)
        yield 1

    state, _ = run_script(job, script, stop=stop)
    if driver_knows:
        assert (state.trials[0].status, state.trials[0].weights) == ("running", "t000-1")
        state, _ = run_script(job, lambda config, start: [3, 2, 1], reopened(state, job))
    assert (state.trials[0].status, losses(state.trials[0].curve)) == ("completed", [3, 2, 1])


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("metrics", "*.csv", 1), ("resume_with", "", 1), ("shared", "data", [1]), ("keep_files", "best", "no")],
)
def test_the_arguments_for_scripts_are_checked(name, good, bad):
    with pytest.raises(InputError, match=f"{name} is for a command or a function"):
        Sweep(TOY, ONE, **{name: good})
    with pytest.raises(InputError, match=f"{name} must be"):
        Sweep(command="true", space=ONE, **{name: bad})


def test_a_resume_keeps_whose_files_stay_unless_it_is_told(tmp_path):
    write_state(Folder(tmp_path), SweepState("id", script_job(ONE, keep_files="best").spec))
    assert [script_job(ONE, tmp_path, keep_files=k).spec.keep_files for k in (None, "all")] == ["best", "all"]


def test_one_shared_path_needs_no_list():
    assert Sweep(command="true", space=ONE, shared="data").shared == ["data"]
