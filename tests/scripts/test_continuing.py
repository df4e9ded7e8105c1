"""A script with `resume_with` goes on from its own checkpoint, whatever has interrupted it."""

import signal

import psutil
import pytest

from tests.support.running import command, start, state_in, wait_until

pytestmark = pytest.mark.slow

# It saves after each epoch, and waits in its fourth for as long as the gate is closed.
RESUMABLE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
first = int(open("out/epoch").read()) + 1 if "--resume" in sys.argv else 1
os.makedirs("out", exist_ok=True)
for epoch in range(first, 7):
    open(os.environ["TRAINED"], "a").write(str(epoch))
    while epoch == 4 and os.path.exists(os.environ["GATE"]):
        time.sleep(0.02)
    open("out/epoch", "w").write(str(epoch))
    open(f"out/{epoch}.pt", "w").close()
    os.path.exists(f"out/{epoch - 1}.pt") and os.remove(f"out/{epoch - 1}.pt")
    print("epoch", epoch, "loss", float(sys.argv[1]) / epoch)
"""
FLAGS = "--space", "x=choice([6])", "--objective", "loss:min", "--pattern", r"epoch (?P<step>\d+) loss (\S+)"


def terminate_job(driver):
    for process in reversed([driver := psutil.Process(driver.pid), *driver.children(recursive=True)]):
        process.terminate()


@pytest.fixture
def interrupted(tmp_path):
    """Interrupts a sweep in its trial's fourth epoch and resumes it. Gives what the resume has printed."""

    def interrupted(interrupt, *flags, source=RESUMABLE):
        (tmp_path / "project").mkdir()
        (tmp_path / "project/train.py").write_text(source)
        (gate := tmp_path / "gate").touch()
        words = (
            "tune",
            *FLAGS,
            "--no-ray",
            "--out",
            tmp_path / "out",
            *flags,
            "--",
            "python",
            "train.py",
            "{x}",
        )
        where = {
            "cwd": tmp_path / "project",
            "env": {"GATE": str(gate), "TRAINED": str(tmp_path / "trained")},
        }
        driver = start(*words, **where)
        listing = tmp_path / "out/trials/t000/.listings/files.json"
        wait_until(lambda: (tmp_path / "trained").exists() and "4" in (tmp_path / "trained").read_text())
        wait_until(lambda: not flags or (listing.exists() and "3.pt" in listing.read_text()))
        family = psutil.Process(driver.pid).children(recursive=True)
        interrupt(driver)
        driver.communicate(timeout=60)
        wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
        gate.unlink()
        printed = command(*words, **where).stderr
        (trial,) = state_in(tmp_path / "out").trials
        assert [(e.step, e.objective) for e in trial.evaluations] == [(n, 6 / n) for n in range(1, 7)]
        assert sorted(path.name for path in tmp_path.glob("out/best/files/out/*")) == ["6.pt", "epoch"]
        assert (tmp_path / "out/best/log.txt").read_text().count("epoch 1 ") == 1
        return printed

    return interrupted


@pytest.mark.parametrize(
    "interrupt",
    [lambda driver: driver.send_signal(signal.SIGINT), lambda driver: driver.kill(), terminate_job],
    ids=["Ctrl-C", "a killed driver", "the job's time limit"],
)
def test_only_the_epoch_that_was_cut_off_is_trained_again(interrupted, tmp_path, interrupt):
    interrupted(interrupt, "--resume-with=--resume")
    assert (tmp_path / "trained").read_text() == "1234456"


def test_any_other_script_continues_from_its_start(interrupted, tmp_path):
    interrupted(terminate_job)
    assert (tmp_path / "trained").read_text() == "1234123456"


def test_a_script_that_cannot_load_its_checkpoint_begins_anew(interrupted, tmp_path):
    source = RESUMABLE.replace('open("out/epoch").read()', '"torn"')
    printed = interrupted(lambda driver: driver.kill(), "--resume-with=--resume", source=source)
    assert (tmp_path / "trained").read_text() == "1234123456" and "could not go on from its files" in printed
