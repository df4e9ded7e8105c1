"""What is printed as ended is on the disk, and trouble with the storage loses nothing."""

from concurrent.futures import wait

import pytest
from ray import tune

from raytrain.driver import writer
from raytrain.reporting.progress import Progress
from raytrain.storage import breaker
from raytrain.storage.folder import Folder
from tests.support.running import rows, state_in, sweep_here

pytestmark = pytest.mark.in_process

SPACE = {"optim.lr": tune.loguniform(1e-3, 0.3)}


def test_a_trial_is_printed_as_ended_only_once_that_is_stored(tmp_path, monkeypatch):
    write, stored = Folder.write, []

    def failing_at_times(folder, name, content):
        failing_at_times.calls += name == "sweep.json"
        if name == "sweep.json" and 5 < failing_at_times.calls < 12:
            raise OSError("unavailable")
        write(folder, name, content)

    def ended(progress, trial):
        stored.append({t.id: t.status for t in state_in(tmp_path).trials}.get(trial.id))

    failing_at_times.calls = 0
    monkeypatch.setattr(Folder, "write", failing_at_times)
    monkeypatch.setattr(Progress, "ended", ended)
    for name in ("_LOCAL_GAP_SECONDS", "_GAP_PER_CPU_SECOND"):
        monkeypatch.setattr(writer, name, 0)
    sweep_here(tmp_path, SPACE, "model.step_seconds=0.002", trials=6, scheduler="fifo")
    assert failing_at_times.calls > 12
    assert stored == ["completed"] * 6


def test_files_wait_out_an_outage_on_the_drivers_disk(tmp_path, monkeypatch, capsys):
    write, writes, out = Folder.write, iter(range(10**6)), tmp_path / "out"

    def failing_for_a_while(folder, name, content):
        if folder.local == out and 20 < next(writes) < 150:
            raise OSError("unavailable")
        write(folder, name, content)

    expected = sweep_here(tmp_path / "undisturbed", SPACE, trials=6, scheduler="pbt")
    monkeypatch.setattr(Folder, "write", failing_for_a_while)
    monkeypatch.setattr(breaker, "_PAUSE_SECONDS", 0)
    for name in ("_LOCAL_GAP_SECONDS", "_GAP_PER_CPU_SECOND"):
        monkeypatch.setattr(writer, name, 0)
    state = sweep_here(out, SPACE, "model.step_seconds=0.002", trials=6, scheduler="pbt")
    assert "works again" in (printed := capsys.readouterr().err) and "damaged" not in printed
    assert rows(out, "history") == rows(tmp_path / "undisturbed", "history")
    assert len(state.files()) == len(expected.files())
    assert all((out / name).is_file() for name in state.files())


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text('{"id": ')])
def test_a_lost_state_is_read_from_its_spare_copy(tmp_path, damage, capsys):
    before = sweep_here(tmp_path, SPACE, trials=3)
    damage(tmp_path / "sweep.json")
    assert sweep_here(tmp_path, SPACE, trials=3).trials == before.trials
    assert "Its spare copy" in capsys.readouterr().err
    (tmp_path / ".sweep.json.gz").unlink()
    assert state_in(tmp_path).id == before.id


def test_files_do_not_pile_up_between_saves_that_are_far_apart(tmp_path, monkeypatch):
    counts, save_when_due = [], writer.StateWriter.save_when_due

    def counting(self, state):
        # Twice, since the first call may only end the work under way.
        for _ in range(2):
            save_when_due(self, state)
            wait(filter(None, [self._saving]))
        assert all((tmp_path / name).is_file() for name in state.files() | state_in(tmp_path).files())
        counts.append(len(list(tmp_path.glob("*/*.safetensors"))) - len(state.files()))

    monkeypatch.setattr(writer.StateWriter, "save_when_due", counting)
    monkeypatch.setattr(writer, "_LOCAL_GAP_SECONDS", 0)
    monkeypatch.setattr(writer, "_GAP_PER_CPU_SECOND", 1e6)
    sweep_here(tmp_path, SPACE, trials=12, scheduler="fifo")
    assert len(counts) > 24 and max(counts) <= 6
