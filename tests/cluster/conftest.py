import tempfile
from pathlib import Path

import pytest

from tests.support.clusters import Cluster, kill_tree
from tests.support.projects import Gate, make_project
from tests.support.running import start


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def unstarted_cluster():
    with tempfile.TemporaryDirectory(prefix="rt", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder))
        try:
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def tune(cluster, project):
    """Starts `tune` in the project's folder, with the cluster in RAY_ADDRESS."""
    started = []

    def start_tune(*arguments, env=None):
        environment = cluster.env | {"RAY_ADDRESS": cluster.address} | (env or {})
        started.append(start("tune", *arguments, cwd=project, env=environment))
        return started[-1]

    yield start_tune
    for process in started:
        kill_tree(process)
