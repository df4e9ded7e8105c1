"""The Ray that a command starts for itself. Only the last test starts a real one."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import ray

from raytrain.cluster import connecting, ray_compat
from raytrain.errors import RunError
from raytrain.storage.folder import Folder
from tests.support.clusters import kill_tree
from tests.support.projects import finish
from tests.support.running import rows

LONG = "/scratch/" + "x" * 40


@pytest.fixture
def connect(tmp_path, monkeypatch):
    """Gives the CPUs and the temporary folder that a stand-in for `ray.init` was given."""
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(connecting, "_disconnect", lambda: None)
    monkeypatch.delenv("RAY_TMPDIR", raising=False)

    def connect(error=None):
        given = {}

        def init(address, num_cpus, **options):
            if error:
                raise error
            given.update(cpus=num_cpus, tmpdir=os.environ.get("RAY_TMPDIR"))
            return SimpleNamespace(dashboard_url=None)

        monkeypatch.setattr(ray, "init", init)
        with connecting.connected(None, Folder(tmp_path)):
            return given

    return connect


@pytest.mark.parametrize(("allowed", "detected", "cpus"), [(4, 64, 4), (64, 64, None), (8, 2, None)])
def test_it_gets_the_lesser_of_the_affinity_and_a_containers_quota(
    connect, monkeypatch, allowed, detected, cpus
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)), raising=False)
    monkeypatch.setattr(ray._private.utils, "get_num_cpus", lambda override_docker_cpu_warning: detected)
    assert (ray_compat.detected_cpus(), connect()["cpus"]) == (detected, cpus)


@pytest.mark.parametrize(
    ("tmpdir", "own", "used"), [("/scratch", None, None), (LONG, None, "/tmp"), (LONG, "/mine", "/mine")]
)
def test_a_long_tmpdir_is_replaced_for_ray_alone(connect, monkeypatch, capsys, tmpdir, own, used):
    monkeypatch.setenv("TMPDIR", tmpdir)
    if own:
        monkeypatch.setenv("RAY_TMPDIR", own)
    assert connect()["tmpdir"] == used
    assert ("TMPDIR is too long" in capsys.readouterr().err) == (used == "/tmp")
    assert (os.environ["TMPDIR"], os.environ.get("RAY_TMPDIR")) == (tmpdir, own)


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (Exception("The node timed out.\nMore"), "The node timed out. Try again"),
        (
            OSError("AF_UNIX path too long"),
            "OSError: AF_UNIX path too long. Set RAY_TMPDIR to a shorter path",
        ),
    ],
)
def test_a_start_that_fails_gives_one_line(connect, tmp_path, error, line):
    with pytest.raises(RunError) as raised:
        connect(error)
    assert str(raised.value) == f"cannot start Ray: {line}, or use --no-ray. ray.log has more"
    assert "Traceback" in (tmp_path / "ray.log").read_text()


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_a_sweep_on_one_allowed_core_with_a_long_tmpdir_and_a_non_ascii_folder(project, tmp_path):
    out, tmpdir = tmp_path / "modèle", tmp_path / ("long" * 5)
    tmpdir.mkdir()
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable]
    process = subprocess.Popen(
        [*pinned, "-m", "raytrain.tune", "space.py", "--concurrency", "2", "--out", out],
        cwd=project,
        env={k: v for k, v in os.environ.items() if k != "RAY_TMPDIR"} | {"TMPDIR": str(tmpdir)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        output = finish(process)
    finally:
        kill_tree(process)
    assert [row["status"] for row in rows(out, "trials")] == ["completed"] * 3
    assert "--concurrency is 2, but only 1 fit at once" in output
    assert (output.count("TMPDIR is too long"), output.count("Device: ")) == (1, 1)
    assert "lost its worker" not in output
    assert "cannot export metrics" not in (out / "ray.log").read_text()
