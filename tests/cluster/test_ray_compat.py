"""The internals that raytrain uses exist in this Ray, and each has a way out for when it is gone."""

import io
from contextlib import ExitStack

import pytest
import ray
from ray._private import ray_constants, state, worker

from raytrain.cluster import ray_compat, startup
from raytrain.config.schema import ScalingConfig
from raytrain.errors import InputError, RunError


def test_the_settings_and_the_printing_are_replaced_and_come_back():
    before, log = (ray_constants.ENABLE_RAY_CLUSTER, worker.print_to_stdstream), io.StringIO()
    with ExitStack() as stack:
        ray_compat.keep_on_loopback(stack)
        ray_compat.reuse_environment(stack)
        ray_compat.divert_workers(stack, log)
        assert not (ray_constants.ENABLE_RAY_CLUSTER or ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
        worker.print_to_stdstream({"pid": 7, "lines": ["hello"]}, False)
    assert log.getvalue() == "(7) hello\n"
    assert (ray_constants.ENABLE_RAY_CLUSTER, worker.print_to_stdstream) == before


def test_the_names_that_have_a_silent_fallback_exist():
    from ray._private.node import Node

    names = [worker._changeproctitle, ray._raylet.setproctitle, state.available_resources_per_node]
    assert all(map(callable, [*names, Node.live_processes, Node.get_logs_dir_path]))


def test_ray_is_not_started_where_it_cannot_be_kept_on_loopback(monkeypatch):
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(RunError, match=r"cannot keep Ray .* on loopback"):
        ray_compat.keep_on_loopback(ExitStack())


def test_what_is_only_a_comfort_is_done_without(monkeypatch):
    monkeypatch.setattr(worker, "_changeproctitle", worker._changeproctitle)
    monkeypatch.delattr(worker, "print_to_stdstream")
    monkeypatch.delattr(ray._raylet, "setproctitle")
    monkeypatch.delattr(state, "available_resources_per_node")
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 3})
    ray_compat.divert_workers(ExitStack(), io.StringIO())
    ray_compat.set_process_title("ray::sweep/t000")
    assert not hasattr(worker, "print_to_stdstream")
    assert (ray_compat.free_resources(), ray_compat.started_pids()) == ([{"CPU": 3}], [])


def test_without_the_autoscalers_limits_the_concurrency_says_how_far_to_grow(monkeypatch, capsys):
    monkeypatch.delattr(type(state.state), "get_cluster_config")
    monkeypatch.setattr(startup.RayBackend, "nodes", lambda: [{"CPU": 0, ray_compat.HEAD_RESOURCE: 1}])
    scaling = ScalingConfig(workers=2, gpus_per_worker=1)
    assert startup._cluster_capacity(scaling, 5).slots_at_most(startup.RayBackend.nodes()) == 5
    assert "set --concurrency" in capsys.readouterr().err
    with pytest.raises(InputError, match="a trial needs 2 workers"):
        startup._cluster_capacity(scaling, None)
