"""What is printed as ended is on the disk, and checkpoints do not pile up in the driver."""

import time

from ray import tune

from raytrain.reporting.progress import Progress
from raytrain.state import writer
from raytrain.state.storage import Folder
from tests.support.running import state_in, sweep_here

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


def test_the_sweep_waits_for_a_slow_storage_before_checkpoints_pile_up(tmp_path, monkeypatch):
    write, put, held = Folder.write, writer.StateWriter.put, []

    def slow(folder, name, content):
        time.sleep(0.1 * name.startswith("checkpoints"))
        write(folder, name, content)

    def noting(self, name, content):
        held.append(self._unwritten_bytes())
        return put(self, name, content)

    monkeypatch.setattr(Folder, "write", slow)
    monkeypatch.setattr(writer.StateWriter, "put", noting)
    monkeypatch.setattr(writer, "_LOCAL_GAP_SECONDS", 1000)
    monkeypatch.setattr(writer, "_MOST_UNWRITTEN_BYTES", 2**20)
    sweep_here(
        tmp_path, SPACE, "model.ballast_mb=1", "train.steps=9", trials=4, concurrency=4, scheduler="fifo"
    )
    # One result's checkpoint and weights are on their way out while the next checkpoint comes in.
    assert 2**20 < max(held) < 3.5 * 2**20
