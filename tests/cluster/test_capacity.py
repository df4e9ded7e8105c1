import pytest

from raytrain.cluster.capacity import fit, worker_nodes_of
from raytrain.config.schema import ScalingConfig
from raytrain.errors import InputError

HEAD = {"node:__internal_head__": 1}
CPU = {"CPU": 4}
T4 = {"CPU": 8, "GPU": 2, "accelerator_type:T4": 1}
A100 = {"CPU": 8, "GPU": 4, "accelerator_type:A100": 1}


@pytest.mark.parametrize(
    ("scaling", "nodes", "slots"),
    [
        ({}, [HEAD, CPU, CPU], 8),
        ({"workers": 3}, [CPU, CPU], 2),
        ({"cpus_per_worker": 3}, [CPU, CPU], 2),
        ({"cpus_per_worker": 0.1}, [CPU], 40),
        ({}, [CPU, T4], 2),
        ({"gpus_per_worker": 0}, [CPU, T4], 12),
        ({"gpus_per_worker": 0.5}, [T4], 4),
        ({"gpus_per_worker": 0.4}, [T4], 4),
        ({"gpus_per_worker": 0.25}, [{"CPU": 8, "GPU": 0.5}], 2),
        ({"gpus_per_worker": 0.1}, [T4], 8),
        ({"accelerator_type": "A100"}, [T4, A100], 4),
    ],
)
def test_slots_follow_from_the_scarcest_resource_of_each_node(scaling, nodes, slots):
    assert fit(ScalingConfig(**scaling), nodes).slots_at_most(nodes) == slots


@pytest.mark.parametrize(
    ("scaling", "need"),
    [
        ({"workers": 9}, "9 workers with 1 CPU, 0 GPU each"),
        ({"cpus_per_worker": 5}, "1 worker with 5 CPU, 0 GPU"),
        ({"gpus_per_worker": 0.5}, "1 worker with 1 CPU, 0.5 GPU"),
        ({"accelerator_type": "H100"}, "1 worker with 1 CPU, 0 GPU (H100)"),
    ],
)
def test_a_refusal_sets_what_is_needed_against_what_there_is(scaling, need):
    with pytest.raises(InputError) as refusal:
        fit(ScalingConfig(**scaling), [CPU, CPU])
    assert str(refusal.value) == f"a trial needs {need}, but the cluster has 2 nodes with 4 CPU, 0 GPU"


def test_an_autoscaler_counts_with_its_best_nodes_up_to_its_limit():
    kinds = {
        "head": {"resources": CPU},
        "t4": {"resources": T4},
        "a100": {"resources": A100, "max_workers": 1},
    }
    growth = worker_nodes_of({"max_workers": 3, "head_node_type": "head", "available_node_types": kinds})
    capacity = fit(ScalingConfig(), [HEAD | CPU], *growth)
    assert capacity.slots_at_most([HEAD | CPU]) == 4 + 2 + 2
    # A node that it has started already is one of those three.
    assert capacity.slots_at_most([HEAD | CPU, T4]) == 8
    assert fit(ScalingConfig(gpus_per_worker=0), [HEAD | CPU], *growth).slots_at_most([HEAD | CPU]) == 28
    with pytest.raises(InputError, match="can grow to 3 worker nodes"):
        fit(ScalingConfig(workers=9), [HEAD | CPU], *growth)
