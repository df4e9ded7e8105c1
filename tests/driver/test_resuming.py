import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from raytrain.driver.recorder import Recorder
from raytrain.driver.writer import StateWriter
from raytrain.errors import InputError, RunError
from raytrain.model.inference import evaluate
from raytrain.search.schedulers.forecast import ForecastScheduler
from raytrain.storage.folder import Folder
from raytrain.storage.locking import locked
from raytrain.trainables.family.runner import FamilyRunner
from tests.support.running import contents, rows, state_in, sweep_here, timeless, train_here
from tests.support.steady import Steady

pytestmark = pytest.mark.in_process

SPACE = {"optim.lr": tune.loguniform(1e-3, 0.3), "ema.decay": tune.choice([0.3, 0.6])}


def save(writer, state):
    writer.once_saved(lambda: None)
    writer.flush_actions(state)


@pytest.mark.parametrize("scheduler", ["asha", "hyperband", "pbt"])
@pytest.mark.slow
def test_a_folder_copied_at_any_moment_resumes_to_the_same_tables(tmp_path, monkeypatch, scheduler):
    ticks, copies = iter(range(10**6)), []

    def save_and_copy(writer, state):
        if next(ticks) % 13 == 5 and any(trial.status == "running" for trial in state.trials):
            save(writer, state)
            # Another thread is writing those.
            unfinished = shutil.ignore_patterns("*.partial", ".locks")
            copies.append(
                shutil.copytree(tmp_path / "whole", tmp_path / f"copy{len(copies)}", ignore=unfinished)
            )

    arguments = {"trials": 7, "scheduler": scheduler}
    with monkeypatch.context() as patch:
        patch.setattr(StateWriter, "save_when_due", save_and_copy)
        sweep_here(tmp_path / "whole", SPACE, "model.dropout=0.2", **arguments)
    assert len(copies) >= 3
    for copy in copies:
        assert (
            any(row["status"] in ("running", "paused") for row in rows(copy, "trials"))
            or len(rows(copy, "trials")) < 7
        )
        sweep_here(copy, SPACE, "model.dropout=0.2", **arguments)
        assert timeless(rows(copy, "trials")) == timeless(rows(tmp_path / "whole", "trials"))
        assert rows(copy, "history") == rows(tmp_path / "whole", "history")
        assert sorted(contents(copy / "weights").values()) == sorted(
            contents(tmp_path / "whole/weights").values()
        )


def test_more_trials_run_just_the_additional_ones(tmp_path, monkeypatch):
    sweep_here(tmp_path, SPACE, trials=8)
    before, trained = rows(tmp_path, "trials"), set()
    monkeypatch.setattr(
        Recorder,
        "start_request",
        lambda *given, made=Recorder.start_request: trained.add(given[1].id) or made(*given),
    )
    sweep_here(tmp_path, SPACE, trials=12)
    assert trained == {"t008", "t009", "t010", "t011"}
    assert rows(tmp_path, "trials")[:8] == before


def test_a_finished_sweep_asks_for_no_worker(tmp_path, monkeypatch, capsys):
    sweep_here(tmp_path, SPACE, trials=3)
    first = capsys.readouterr().out.splitlines()
    monkeypatch.delattr("raytrain.driver.run._open_pool")
    sweep_here(tmp_path, SPACE, trials=3)
    assert capsys.readouterr().out.splitlines()[-6:] == first[-6:]


def test_edited_ranges_are_applied_and_recorded(tmp_path):
    sweep_here(tmp_path, SPACE, trials=4)
    before = rows(tmp_path, "trials")
    edited = {
        "optim.lr": tune.uniform(0.4, 0.5),
        "ema.decay": tune.choice([0.7]),
        "model.width": tune.choice([3]),
    }
    state = sweep_here(tmp_path, edited, trials=7)
    table = rows(tmp_path, "trials")
    assert table[:4] == [row | {"model.width": 8} for row in before]
    assert all(0.4 <= row["optim.lr"] <= 0.5 and row["model.width"] == 3 for row in table[4:])
    assert any("optim.lr was 0.001 to 0.3, log scale, now 0.4 to 0.5" in edit for edit in state.edits)


@pytest.mark.parametrize(
    ("overrides", "options", "difference"),
    [
        (["model.width=9"], {}, "model.width was 8, now 9"),
        (["train.steps=72"], {}, "train.steps was 36, now 72"),
        (["model.items=40"], {}, "the data has changed"),
        ([], {"objective": ("size", "max")}, r"the objective was the lowest mse, now the highest size"),
        ([], {"scheduler": "pbt"}, "the scheduler was forecast, now pbt"),
    ],
)
def test_an_edit_that_makes_scores_incomparable_is_refused_and_changes_nothing(
    tmp_path, overrides, options, difference
):
    sweep_here(tmp_path, SPACE, trials=2)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=difference):
        sweep_here(tmp_path, SPACE, *overrides, trials=4, **options)
    assert contents(tmp_path) == before


def test_one_changed_number_in_the_data_is_refused(project):
    sweep_here(project / "out", SPACE, config=project / "toy.yaml", trials=2)
    data = np.load(project / "x.npy")
    data[7, 2] += 1e-6
    np.save(project / "x.npy", data)
    with pytest.raises(InputError, match="the data has changed"):
        sweep_here(project / "out", SPACE, config=project / "toy.yaml", trials=3)


def test_changed_code_is_refused_but_a_new_comment_is_not(project):
    sweep_here(project / "out", SPACE, config=project / "toy.yaml", trials=2)
    code = (project / "toy.py").read_text()
    (project / "toy.py").write_text("# A remark.\n" + code.replace("misbehaves on request", "acts up"))
    sweep_here(project / "out", SPACE, config=project / "toy.yaml", trials=3)
    (project / "toy.py").write_text(code.replace("nn.Tanh", "nn.ReLU"))
    with pytest.raises(InputError, match="your code has changed"):
        sweep_here(project / "out", SPACE, config=project / "toy.yaml", trials=4)


def test_a_moved_project_resumes_and_exports(project, tmp_path):
    sweep_here(project / "out", SPACE, config=project / "toy.yaml", trials=3)
    moved = project.rename(tmp_path / "déplacé à côté")
    shutil.rmtree(moved / "out/best")
    state = sweep_here(moved / "out", SPACE, config=moved / "toy.yaml", trials=5)
    assert evaluate(moved / "out/best", [], "val")["objective"] == state.winner().objective


def test_a_file_that_the_model_names_may_move_but_not_change(tmp_path):
    def run(name, text):
        (tmp_path / name).write_text(text)
        return sweep_here(tmp_path / "out", SPACE, f"model.vocabularies=[{tmp_path / name}]", trials=2)

    assert run("words.txt", "one two").id == run("moved.txt", "one two").id
    with pytest.raises(InputError, match=r"the content of model\.vocabularies\.0 has changed"):
        run("moved.txt", "one six")


def test_a_second_process_is_refused(tmp_path):
    with locked(Folder(tmp_path)), pytest.raises(InputError, match="another raytrain process"):
        sweep_here(tmp_path, SPACE, trials=2)


@pytest.mark.parametrize("name", ["notes.txt", "best/thesis.tex", "sweep.json"])
def test_a_folder_that_is_not_ours_is_left_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"not a sweep's|not written by raytrain"):
        sweep_here(tmp_path, SPACE, trials=2)
    assert contents(tmp_path) == before


def test_train_and_tune_do_not_share_a_folder(tmp_path):
    train_here(tmp_path)
    with pytest.raises(InputError, match="belongs to `raytrain train`"):
        sweep_here(tmp_path, SPACE)


def test_a_finished_run_trains_on_when_given_more_steps(tmp_path):
    train_here(tmp_path / "extended", "train.eval_every_steps=4")
    for name in ("extended", "whole"):
        train_here(tmp_path / name, "train.eval_every_steps=4", "train.steps=48")
    assert rows(tmp_path / "extended", "history") == rows(tmp_path / "whole", "history")


class BreaksAtAStep(Steady):
    def forward(self, batch, step):
        if self.training and step == 22 and Path(self.settings.only_while).exists():
            raise ZeroDivisionError
        return super().forward(batch, step)


class CountsAndBreaks(BreaksAtAStep):
    count = 0

    def forward(self, batch, step):
        self.count += self.training
        return super().forward(batch, step)


@pytest.mark.parametrize(
    ("family", "step"), [(f"{__name__}:BreaksAtAStep", 22), (f"{__name__}:CountsAndBreaks", 20)]
)
def test_a_failed_run_goes_on_from_its_last_sound_step_once_the_bug_is_fixed(tmp_path, family, step):
    switch = tmp_path / "broken"
    switch.touch()
    overrides = [f"family={family}", f"model.only_while={switch}"]
    with pytest.raises(RunError, match="the run failed: ZeroDivisionError"):
        train_here(tmp_path / "run", *overrides)
    assert f"-{step}-" in state_in(tmp_path / "run").trials[0].checkpoints[-1]
    switch.unlink()
    for name in ("run", "whole"):
        train_here(tmp_path / name, *overrides)
    assert rows(tmp_path / "run", "history") == rows(tmp_path / "whole", "history")


def test_failures_that_ended_an_earlier_command_do_not_end_the_next(tmp_path, children):
    def fails_once_another_has_saved(start, runner, request):
        while request.trial_id in ("t000", "t001", "t002"):
            time.sleep(0.2)
            if list(tmp_path.glob("checkpoints/t003-8-*")) + list(tmp_path.glob("checkpoints/t003-36-*")):
                raise ZeroDivisionError
        start(runner, request)

    children.wrap(FamilyRunner, "_start", fails_once_another_has_saved)
    with pytest.raises(RunError, match="failed with the same error"):
        sweep_here(tmp_path, SPACE, trials=6, scheduler="fifo", concurrency=4)
    children.undo()
    assert len(sweep_here(tmp_path, SPACE, trials=6, scheduler="fifo").ranking()) == 3


def test_an_exception_in_a_scheduler_leaves_a_state_that_resumes_exactly(tmp_path, monkeypatch):
    sweep_here(tmp_path / "whole", SPACE, trials=6)
    decide = ForecastScheduler.decide
    with monkeypatch.context() as patch:
        patch.setattr(StateWriter, "save_when_due", save)
        patch.setattr(
            ForecastScheduler,
            "decide",
            lambda *given: 1 / 0 if given[1].id == "t003" else decide(*given),
        )
        with pytest.raises(ZeroDivisionError):
            sweep_here(tmp_path / "out", SPACE, trials=6)
    sweep_here(tmp_path / "out", SPACE, trials=6)
    assert timeless(rows(tmp_path / "out", "trials")) == timeless(rows(tmp_path / "whole", "trials"))


def test_a_users_files_in_the_folder_survive_a_resume_and_a_new_winner(tmp_path):
    sweep_here(tmp_path, SPACE, trials=1)
    own = [tmp_path / name for name in ("weights/mine.safetensors", "best/notes.txt", "best/samples/0.png")]
    for file in own:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (tmp_path / "best/config.yaml").write_text("# edited")
    sweep_here(tmp_path, SPACE, trials=1)
    assert (tmp_path / "best/config.yaml").read_text() == "# edited"
    assert not sweep_here(tmp_path, SPACE, trials=4).winner().is_baseline
    assert [file.read_text() for file in own] == ["mine"] * 3


def test_damaged_weights_are_restored_from_the_export_or_else_the_next_best_wins(tmp_path, capsys):
    first, second, *_ = sweep_here(tmp_path, SPACE, trials=4, scheduler="fifo").ranking()
    (tmp_path / first.weights).write_bytes(b"cut")
    assert sweep_here(tmp_path, SPACE, trials=4, scheduler="fifo").winner().id == first.id
    for file in (first.weights, "best/weights.safetensors"):
        (tmp_path / file).write_bytes(b"cut")
    sweep_here(tmp_path, SPACE, trials=4, scheduler="fifo")
    assert f"{first.id} cannot win" in capsys.readouterr().err
    assert evaluate(tmp_path / "best", [], "val")["objective"] == second.objective


def test_starting_weights_are_compared_by_content(tmp_path):
    for name, seed in (("one", 1), ("same", 1), ("other", 2)):
        train_here(tmp_path / name, f"seed={seed}")
    for trials, name in ((2, "one"), (3, "same")):
        sweep_here(tmp_path / "out", SPACE, f"train.init_from={tmp_path / name}/best", trials=trials)
    with pytest.raises(InputError, match="init_from names other weights"):
        sweep_here(tmp_path / "out", SPACE, f"train.init_from={tmp_path}/other/best", trials=4)


def test_a_disk_that_stays_full_ends_the_sweep(tmp_path, monkeypatch):
    write = Folder.write

    def write_no_weights(folder, name, content):
        if name.startswith("weights/"):
            raise OSError("No space left on device")
        write(folder, name, content)

    monkeypatch.setattr(Folder, "write", write_no_weights)
    for name, value in (("OUTAGE_SECONDS", 0), ("_LOCAL_GAP_SECONDS", 0)):
        monkeypatch.setattr(f"raytrain.driver.writer.{name}", value)
    for name in ("LIMIT_SECONDS", "PAUSE_SECONDS"):
        monkeypatch.setattr(f"raytrain.storage.retry.{name}", 0)
    with pytest.raises(RunError, match="No space left"):
        sweep_here(tmp_path, SPACE, trials=10**6)
    assert state_in(tmp_path).trials


def test_an_edited_range_that_moves_the_rungs_is_refused(tmp_path):
    sweep_here(tmp_path, {"ema.start_step": tune.randint(0, 7)}, trials=2)
    with pytest.raises(InputError, match=r"rungs were at steps \[8, 24\], now \[4, 12\]"):
        sweep_here(tmp_path, {"ema.start_step": tune.randint(0, 3)}, trials=4)


def test_the_familys_own_objective_may_be_named_or_left_out(tmp_path):
    sweep_here(tmp_path, SPACE, trials=2, objective=("mse", "min"))
    assert len(sweep_here(tmp_path, SPACE, trials=3).trials) == 3
