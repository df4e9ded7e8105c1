"""Stores a finished and a killed folder of each sweep in `kinds/`, for later versions to open.

PYTHONPATH=RELEASE python tests/formats/store_kinds.py tests/formats/kinds-NUMBER.tar.xz
"""

import gzip
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import raytrain
from raytrain.driver.writer import StateWriter
from raytrain.state.state_file import read_state
from raytrain.storage.folder import Folder


def evaluations(state):
    return sum(len(trial.evaluations) for trial in state.trials)


def die_after(count):
    """The state is saved just before the kill, since so short a sweep would otherwise have saved nothing."""
    save_when_due = StateWriter.save_when_due

    def save_or_die(writer, state):
        running = [trial for trial in state.trials if trial.status == "running"]
        has_progress = any(t.evaluations if state.spec.script else t.checkpoints for t in running)
        if evaluations(state) >= count and has_progress and len(running) < len(state.trials):
            writer.once_saved(lambda: os.kill(os.getpid(), signal.SIGKILL))
            writer.flush_actions(state)
        save_when_due(writer, state)

    StateWriter.save_when_due = save_or_die


def exit_code(run, kind, out, kill_after=None):
    def work():
        if kill_after:
            die_after(kill_after)
        run(kind, out)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    return process.exitcode


def rewrite_paths(project):
    places = {
        project: "/project",
        project.parent: "/scratch",
        Path(sys.prefix): "/python",
        Path(raytrain.__file__).parents[1]: "/release",
    }
    for file in filter(Path.is_file, project.rglob("*")):
        is_zipped = file.suffix == ".gz"
        if is_zipped or file.suffix in (".json", ".yaml", ".sh", ".txt", ".py", ".partial"):
            content = gzip.decompress(file.read_bytes()) if is_zipped else file.read_bytes()
            for path, name in places.items():
                content = content.replace(bytes(path), name.encode())
            file.write_bytes(gzip.compress(content) if is_zipped else content)


def archived(member):
    """A report holds megabytes of JavaScript, and nothing reads it back."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "__pycache__" in member.name or "report.html" in member.name else member


def store(target):
    print("Storing with", raytrain.__file__)
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = str(Path(scratch).resolve())
        # A script that ends at once could not be killed half-way.
        os.environ |= {"OMP_NUM_THREADS": "1", "EPOCH_SECONDS": "0.15"}
        project = shutil.copytree(Path(__file__).with_name("kinds"), Path(tempfile.tempdir) / "project")
        sweeps = runpy.run_path(str(project / "sweeps.py"))
        for kind in sweeps["SWEEPS"]:
            finished, killed = project / kind / "finished", project / kind / "killed"
            assert exit_code(sweeps["run"], kind, finished) == 0
            half = evaluations(read_state(Folder(finished))) // 2
            assert exit_code(sweeps["run"], kind, killed, half + 1) == -signal.SIGKILL
        rewrite_paths(project)
        with tarfile.open(target, "w:xz") as archive:
            archive.add(project, ".", filter=archived)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
