"""Ray's own autoscaler, over a provider that starts its nodes on this machine."""

import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

from tests.support.projects import PATIENCE_SECONDS, finish, while_running
from tests.support.running import ROOT, state_in, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster(unstarted_cluster):
    cluster = unstarted_cluster
    provider = {"type": "external", "module": "cloud.LocalCloud", "gcs_address": cluster.address}
    provider |= dict.fromkeys(
        ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"], True
    )
    small = {"object_store_memory": 200_000_000}
    config = {
        "cluster_name": "local",
        "provider": provider | {"head_node_id": FAKE_HEAD_NODE_ID},
        "max_workers": 2,
        "idle_timeout_minutes": 0.1,
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "cpu": {"resources": {"CPU": 4} | small, "node_config": {}, "min_workers": 0, "max_workers": 2},
            "gpu": {"resources": {"CPU": 4, "GPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
        "auth": {},
        "upscaling_speed": 100,
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    for stage in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ):
        config[f"{stage}_commands"] = []
    (file := cluster.folder / "cluster.yaml").write_text(yaml.safe_dump(config))
    env = dict.fromkeys(["RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"], "1")
    env |= dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID)
    env |= {"PYTHONPATH": str(ROOT / "tests/support"), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    cluster.start_head(f"--autoscaling-config={file}", env=env)
    return cluster


def test_a_tpe_sweep_takes_the_cluster_from_no_nodes_to_two_and_back(tune, cluster, gate, tmp_path):
    assert cluster.worker_count() == 0
    flags = ["--search", "tpe", "--trials", "10", "--concurrency", "8", "--out", tmp_path / "out"]
    process = tune("space.py", "scaling.gpus_per_worker=0", gate.setting, *flags)
    # No trial has ended yet, so the demand for all eight did not wait for the searcher.
    held = gate.wait_for(8, process)
    assert cluster.worker_count() == 2
    gate.open(but_for=[min(held)])
    while_running(process, lambda: cluster.worker_count() == 1)
    while_running(process, lambda: len(cluster.listed("placement_groups", "CREATED", "PENDING")) == 1)
    gate.open()
    output = finish(process)
    assert "Asking the autoscaler for room for 8 trials: a trial needs 1 worker with 1 CPU, 0 GPU" in output
    assert [trial.status for trial in state_in(tmp_path / "out").trials] == ["completed"] * 10
    wait_until(lambda: cluster.worker_count() == 0, PATIENCE_SECONDS)


def test_more_than_the_cluster_can_grow_to_is_refused(tune, tmp_path):
    output = finish(tune("space.py", "scaling.workers=3", "--out", tmp_path), status=2)
    assert "needs 3 workers with 1 CPU, 1 GPU each" in output
    assert (
        "can grow to 2 worker nodes out of 2 nodes with 4 CPU, 0 GPU and 2 nodes with 4 CPU, 1 GPU" in output
    )


def test_nodes_that_never_come_end_the_wait_and_the_demand(tune, cluster, tmp_path):
    output = finish(tune("space.py", "scaling.wait_seconds=10", "--trials", "1", "--out", tmp_path), status=1)
    assert (
        "no room for a trial after 10 s (scaling.wait_seconds): a trial needs 1 worker with 1 CPU, 1 GPU"
        in output
    )
    wait_until(lambda: not cluster.leftovers())
