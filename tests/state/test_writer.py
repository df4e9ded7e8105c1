"""What is printed as ended is on the disk, and checkpoints do not pile up in the driver."""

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
