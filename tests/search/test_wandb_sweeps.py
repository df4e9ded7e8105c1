import re

import pytest

from raytrain.driver.request import Request
from raytrain.driver.space_files import read_sweep
from raytrain.errors import InputError
from raytrain.search.schedulers.asha import EarlyTerminate, StoppingAsha
from raytrain.search.schedulers.base import LiveTrial, Run
from raytrain.state.objective import Objective
from raytrain.state.trial import Evaluation
from raytrain.tune import main
from tests.support.running import ROOT, TOY, job_of, run_here, state_in

RATES = "parameters:\n  optim.lr: {distribution: log_uniform_values, min: 1e-3, max: 1e-1}\n"
RANDOM = f"method: random\nrun_cap: 6\n{RATES}"


@pytest.fixture
def imported(tmp_path):
    def imported(text, config=TOY, **overrides):
        (tmp_path / "rates.yml").write_text(text)
        return job_of(read_sweep(str(tmp_path / "rates.yml"), str(config)), overrides)

    return imported


def run(job, out):
    run_here(job, Request(out, no_ray=True))
    return state_in(out)


def test_a_plain_file_runs_every_trial_to_the_end_without_a_warning(imported, tmp_path, capsys):
    job = imported(RANDOM)
    assert "rates.yml" not in capsys.readouterr().err
    assert (job.spec.space_file, job.spec.scheduler, job.spec.search) == (
        str(tmp_path / "rates.yml"),
        "fifo",
        "random",
    )
    assert [trial.status for trial in run(job, tmp_path / "out").trials] == ["completed"] * 6


def test_the_target_holds_for_the_files_own_objective(imported, tmp_path, capsys):
    assert imported(RANDOM + "metric: {name: mse, goal: minimize, target: 0.25}").spec.target == 0.25
    (tmp_path / "s.yaml").write_text(
        RANDOM + "metric: {name: x, target: 0.25}\ncommand: [echo, 1, '${args}']"
    )
    for objective, is_kept in ("x:min", True), ("x:max", False):
        assert main([str(tmp_path / "s.yaml"), "--objective", objective, "--pattern=^(1)", "--dry-run"]) == 0
        assert ("until one completes with 0.25" in capsys.readouterr().out) == is_kept


def test_the_command_prints_the_real_ranges(tmp_path, capsys, monkeypatch):
    (tmp_path / "s.yaml").write_text(RANDOM.replace("_values", ""))
    monkeypatch.chdir(TOY.parent)
    assert main([str(tmp_path / "s.yaml"), "--config", "toy.yaml", "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert "optim.lr: 1.001 to 1.105, log scale" in printed.out
    assert "use log_uniform_values" in printed.err
    assert main([str(tmp_path / "s.yaml")]) == 2
    assert "or --config" in capsys.readouterr().err


def test_a_grid_trains_every_point_and_keeps_the_siblings_of_a_nested_key(imported, tmp_path, capsys):
    text = (
        "method: grid\nrun_cap: 50\nparameters:\n  model.width: {min: 2, max: 3}\n"
        "  optim:\n    parameters:\n      eps: {values: [1e-5, 1e-6]}\n      betas: {value: [0.5, 0.6]}\n"
    )
    state = run(imported(text), tmp_path / "out")
    configs = [state.config_of(trial.segments[0]) for trial in state.trials[1:]]
    points = [(config["model"]["width"], config["optim"]["eps"]) for config in configs]
    assert points == [(2, 1e-5), (2, 1e-6), (3, 1e-5), (3, 1e-6)]
    assert {(c["optim"]["lr"], *c["optim"]["betas"]) for c in configs} == {(0.01, 0.5, 0.6)}
    assert state.spec.trials == 5
    assert "the other keys of optim keep the config's values" in capsys.readouterr().err
    assert imported(text.replace("50", "3")).spec.trials == 3


def test_bayes_searches_the_added_distributions_for_the_named_metric(imported, tmp_path):
    text = (
        "method: bayes\nrun_cap: 11\nmetric: {name: size, goal: maximize}\nparameters:\n"
        "  optim.lr: {distribution: log_normal, mu: -5}\n  ema.decay: {distribution: beta, a: 5}\n"
        "  model.width: {distribution: q_log_uniform_values, min: 4, max: 32, q: 4}\n"
        "  optim.name: {values: [adam, sgd], probabilities: [0.8, 0.2]}\n"
    )
    state = run(imported(text, **{"train.steps": 4}), tmp_path / "out")
    assert state.spec.search == "tpe"
    assert state.winner().objective == max(
        trial.best.scores[trial.best.weights]["size"] for trial in state.trials
    )
    assert len({trial.segments[0].params["ema.decay"] for trial in state.trials[1:]}) == 10


def test_listed_decays_are_tracked_and_paths_are_relative_to_the_file(imported, tmp_path):
    job = imported(RANDOM + "  ema.decay: {values: [0.3, 0.6]}\n  data.cache: {value: cache}\n")
    assert job.spec.decays.options == [0.3, 0.6]
    assert job.spec.config["data"]["cache"] == str(tmp_path / "cache")


@pytest.mark.parametrize(
    ("rule", "rungs"),
    [
        ("min_iter: 3", [3, 9, 27, 81]),
        ("min_iter: 1", [1, 3, 9, 27, 81]),
        ("min_iter: 5, eta: 2.5", [5, 12, 31, 78]),
        ("max_iter: 27, s: 2", [3, 9]),
        ("max_iter: 50, s: 9", [1, 5, 16]),
        ("max_iter: 8, s: 2, eta: 2, min_iter: 7", [2, 4]),
    ],
)
def test_rungs_count_evaluations(imported, rule, rungs):
    text = f"{RANDOM}early_terminate: {{type: hyperband, {rule}}}"
    job = imported(text, **{"train.steps": 1000, "train.eval_every_steps": 10})
    assert job.spec.rungs == [10 * rung for rung in rungs]


def test_trials_stop_only_at_rungs_and_max_iter_ends_none(imported, tmp_path):
    job = imported(RANDOM + "early_terminate: {type: hyperband, max_iter: 5, s: 1, eta: 2}")
    ends = {(trial.status, len(trial.evaluations)) for trial in run(job, tmp_path / "out").trials[1:]}
    assert ends == {("stopped", 2), ("completed", 9)}


def test_all_that_is_not_honoured_is_named(imported, capsys):
    job = imported(
        f"method: bayes\n{RATES}  ema.decay: {{min: 0.5, max: 0.9}}\nprogram: t.py\nproject: p\nentity: e\n"
        "command: ['${env}', '${args}']\nname: n\ndescription: d\nseed: 3\ncontroller: {type: local}\n"
        "metric: {name: mse, target: 0.1, impute: best, impute_while_running: best}\n"
        "early_terminate: {type: hyperband, min_iter: 2, s: 2, strict: false}\n"
    )
    err = capsys.readouterr().err
    named = ["bayes", "ema.decay is not drawn", "run_cap", "metric.impute:", "while_running"]
    named += ["no goal", "early_terminate.s,", "early_terminate.strict"]
    named += [
        f"`{key}`" for key in ("program", "project", "entity", "command", "name", "description", "seed")
    ]
    assert [name for name in [*named, "`controller`"] if name not in err] == []
    assert (job.spec.objective.mode, job.spec.config["wandb"]["project"]) == ("min", None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (RATES, "`method` is missing"),
        ("method: custom\n" + RATES, "method cannot be 'custom'"),
        ("method: random", "parameters must be a section"),
        ("method: random\nrun_cap: 0\n" + RATES, "run_cap must be a whole number above 0"),
        (RANDOM + "metric: {name: mse, goal: maximise}", "did you mean 'maximize'"),
        (RANDOM + "metric: {name: mse, gaol: maximize}", "did you mean 'goal'"),
        (RANDOM + "metric: {goal: maximize}", "metric.name"),
        (RANDOM + "metric: {name: val_mse}", "did you mean 'mse'"),
        (RANDOM + "metric: mse", "metric must be a section"),
        (RANDOM + "metrics: [{name: mse}]", "one objective"),
        (RANDOM + "early_termination: {}", "did you mean 'early_terminate'"),
        (RANDOM + "early_terminate: {type: envelope}", "early_terminate.type cannot be"),
        (RANDOM + "early_terminate: {type: hyperband, max_iter: 9}", "max_iter and s"),
        (RANDOM + "early_terminate: {type: hyperband, max_iter: 2, s: 1}", "no rung"),
        (RANDOM + "early_terminate: {type: hyperband, min_iter: 2, eta: 1}", "eta must be above 1"),
        (RANDOM + "  batch_size: {values: [4, 8]}", "did you mean 'train.batch_size'"),
        (RANDOM + "  ema.decay: {min: 0.9, max: 1}", "ema.decay must be at least 0 and below 1"),
        (RANDOM + "  optim.lr: {value: 1}", "duplicate key optim.lr"),
    ],
    ids=lambda text: text[-30:],
)
def test_what_would_be_wrong_is_refused(imported, text, expected):
    with pytest.raises(InputError, match=expected):
        imported(text)


def test_the_documented_file_is_accepted(imported):
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/wandb.md").read_text(), re.DOTALL)
    spec = imported(text).spec
    assert (spec.trials, spec.rungs, list(spec.space)) == (20, [4, 12], ["optim.lr", "train.batch_size"])


@pytest.mark.parametrize(
    ("first", "rungs", "reports"), [(1, [3, 9], [3, 9]), (0, [3, 9], [3, 9]), (0, [1, 3], [2, 3])]
)
def test_a_report_at_step_0_counts_towards_the_rungs(first, rungs, reports):
    run = Run(Objective("loss", "min"), length=0, first_rung=1, has_checkpoints=False)
    scheduler, trial, judged = StoppingAsha(run, EarlyTerminate(rungs, 3)), LiveTrial("t", 0, {}, False), []
    for number in range(first, 12):
        may_wait = scheduler.next_decision(trial) <= number
        trial.evaluations.append(Evaluation(number, number, {}, "raw", 1.0, {}))
        if may_wait and scheduler.is_at_rung(trial):
            judged.append(len(trial.evaluations))
    assert judged == reports
