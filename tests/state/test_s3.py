"""Sweeps whose folder is on a real S3 server."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from pyarrow import fs

import raytrain
from raytrain.state.storage import Folder
from tests.support.clusters import free_ports, kill_tree
from tests.support.projects import Gate, make_project, scores_in, while_running
from tests.support.running import ROOT, command, state_in

pytestmark = pytest.mark.slow

KEY, SECRET = "key-of-the-test", "secret-of-the-test"
_WITHOUT_RAY = """
import sys
from ray import tune
from tests.support.running import sweep_here
out, config, gate = sys.argv[1:]
sweep_here(out, {"optim.lr": tune.loguniform(1e-3, 0.3)}, gate, config=config, trials=3, scheduler="fifo")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weed = shutil.which("weed", path=f"{ROOT / '.tools/seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}")
    if not weed:
        pytest.skip("SeaweedFS is not installed: `weed` is neither in .tools/seaweedfs/bin nor on PATH")
    folder = tmp_path_factory.mktemp("seaweed")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0", "-dir=."]
    flags += ["-s3", "-s3.config=users.json", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
    flags += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=0"]
    flags += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([weed, "server", *flags], cwd=folder, stdout=log, stderr=log)
    options = f"endpoint_override=127.0.0.1:{ports['s3.port']}&scheme=http&region=us-east-1"

    def takes_files():
        with suppress(OSError):
            store, _ = fs.FileSystem.from_uri(
                f"s3://{KEY}:{SECRET}@bucket?{options}&allow_bucket_creation=true"
            )
            store.create_dir("bucket")
            with store.open_output_stream("bucket/probe") as file:
                return file.write(b"probe")

    try:
        while_running(process, takes_files)
        yield options
    finally:
        kill_tree(process)


@pytest.fixture(autouse=True)
def credentials(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


@pytest.mark.ray
def test_a_killed_sweep_resumes_from_an_empty_folder_and_its_winner_can_be_used(server, tmp_path):
    project, gate, out = (
        make_project(tmp_path / "project"),
        Gate(tmp_path / "gate"),
        f"s3://bucket/a?{server}",
    )
    (empty := tmp_path / "empty").mkdir()
    tune = ["tune", project / "space.py", gate.setting, "--out", out]

    def without_ray(out):
        return [sys.executable, "-c", _WITHOUT_RAY, out, project / "config.yaml", gate.setting]

    process = subprocess.Popen(without_ray(out), cwd=ROOT)
    try:
        gate.wait_for(1, process)
        second = command(*tune, cwd=empty, status=2)
        assert "another raytrain process is writing to s3://bucket/a" in second.stderr
        gate.let_pass(gate.held())
        gate.wait_for(1, process)
        while_running(process, lambda: scores_in(out))
    finally:
        kill_tree(process)
    assert state_in(out).status == "running"
    gate.open()

    resumed = command(*tune, cwd=empty)
    assert "Resuming s3://bucket/a" in resumed.stderr
    assert "damaged" not in resumed.stderr
    subprocess.run(without_ray(tmp_path / "local"), cwd=ROOT, check=True)
    assert scores_in(out) == scores_in(tmp_path / "local")

    folder, winner = Folder(out), state_in(out).winner()
    folder.delete("report.html")
    reported = command("report", out, cwd=empty)
    evaluated = command("evaluate", folder / "best", cwd=empty)
    assert json.loads(evaluated.stdout)["objective"] == pytest.approx(winner.objective)
    here, there = (
        raytrain.load(best).state_dict() for best in (tmp_path / "local/best", str(folder / "best"))
    )
    assert all(there[name].equal(tensor) for name, tensor in here.items())

    stored = {name: folder.read(name) for name in folder.names(recursive=True)}
    assert {"report.html", "ray.log", "trials.parquet", "history.parquet"} <= stored.keys()
    assert ".lock" not in stored and not any(empty.iterdir())
    printed = "".join(run.stdout + run.stderr for run in (second, resumed, reported, evaluated))
    everything = b"".join([printed.encode(), *stored.values()])
    assert KEY.encode() not in everything and SECRET.encode() not in everything


def test_a_wrong_secret_is_refused_before_any_trial(server, tmp_path):
    train = ["train", make_project(tmp_path) / "config.yaml", "--no-ray", "--out", f"s3://bucket/b?{server}"]
    refused = command(*train, status=2, env={"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"})
    assert refused.stderr.splitlines()[-1].startswith("error: cannot open s3://bucket/b")
    assert "a-wrong-secret" not in refused.stderr
