import re
import shlex

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from raytrain.cluster.capacity import fit, worker_nodes_of
from raytrain.cluster.ray_compat import config_of_ray_cluster
from raytrain.config.schema import ScalingConfig
from tests.support.running import ROOT, load_config


def read(name):
    text = (ROOT / f"configs/cluster/{name}.yaml").read_text()
    tested = re.search(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert f"rayproject/ray:{tested}-" in text
    return yaml.safe_load(text)


def is_spot(node):
    on_aws = node.get("InstanceMarketOptions", {}).get("MarketType") == "spot"
    return on_aws or node.get("scheduling", {}).get("provisioningModel") == "SPOT"


def eight_gpu_trials_fit(config):
    capacity = fit(ScalingConfig(), [], *worker_nodes_of(config))
    return capacity.per_worker["GPU"] == 1 and capacity.slots_at_most([]) == 8


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_a_clouds_file_passes_rays_schema_and_asks_for_spot_gpus(cloud):
    config = read(cloud)
    validate_config(prepare_config(config))
    assert eight_gpu_trials_fit(config)
    assert [
        name for name, kind in config["available_node_types"].items() if is_spot(kind["node_config"])
    ] == ["gpu"]


def test_rays_autoscaler_accepts_the_cluster_of_the_kuberay_job():
    job = read("kuberay")["spec"]
    cluster = {"metadata": {"name": "raytrain", "namespace": "default"}, "spec": job["rayClusterSpec"]}
    assert eight_gpu_trials_fit(config_of_ray_cluster(cluster))
    _, _, _, space, override, *_ = shlex.split(job["entrypoint"])
    assert load_config(space, [override]).scaling.gpus_per_worker == 1
    del cluster["spec"]["enableInTreeAutoscaling"]
    assert worker_nodes_of(config_of_ray_cluster(cluster))[0] == []
