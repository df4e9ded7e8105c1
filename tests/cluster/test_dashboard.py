import os
import re

import pytest

from raytrain.cluster import dashboard
from raytrain.messages import WorkerResult


def shown(sweep, trials=dict):
    return dashboard.Dashboard(sweep, None, trials)


@pytest.fixture
def recorded(monkeypatch):
    """What reaches a stand-in for Ray's gauges."""
    recorded = {}

    class Gauge:
        def __init__(self, name, *rest):
            self.name = name

        def set(self, value, tags):
            recorded[self.name] = value, tags

    monkeypatch.setattr(dashboard, "Gauge", Gauge)
    monkeypatch.setattr(dashboard.Dashboard, "_keep_current", lambda self: None)
    return recorded


@pytest.mark.parametrize(
    ("folder", "tag"), [("modèle", "mod%C3%A8le"), ("lr 10% (a)", "lr 10% (a)"), ("a" * 250, "a" * 200)]
)
def test_a_folders_name_becomes_a_tag_that_ray_takes(recorded, folder, tag):
    shown(folder).update("t001", WorkerResult(step=4))
    assert recorded["raytrain_step"] == (4, {"sweep": tag, "trial": "t001"})


@pytest.mark.parametrize("method", ["__init__", "set"])
def test_a_fault_in_rays_metrics_warns_once(recorded, monkeypatch, capsys, method):
    def broken(*arguments):
        raise RuntimeError("no agent")

    monkeypatch.setattr(dashboard.Gauge, method, broken)
    own = shown("sweep")
    for step in (1, 2):
        own.update("t001", WorkerResult(step=step))
    assert capsys.readouterr().err == "Warning: cannot export metrics to Ray: RuntimeError: no agent\n"


def test_a_script_has_no_nan_resets(recorded):
    shown("sweep").update("t001", WorkerResult(step=4))
    assert list(recorded) == ["raytrain_step"]


def test_a_workers_title_is_one_word_that_names_its_pack():
    assert dashboard.process_title("my sweep", ["t001"], 1, {}) == "ray::my_sweep/t001/rank1"
    assert (
        dashboard.process_title("s", [f"t00{n}" for n in range(5)], None, {}) == "ray::s/t000+t001+t002+2more"
    )


def test_the_title_and_the_metrics_have_what_the_trials_process_uses(recorded, monkeypatch):
    monkeypatch.setattr(dashboard.ray_compat, "set_process_title", (titles := []).append)
    own = shown("sweep", lambda: {"t001": os.getpid()})
    own.refresh()
    sum(range(10**7))
    own.refresh()
    assert re.fullmatch(r"ray::sweep/t001\(cpu:[1-9]\d*%,memory:[\d.]+[MG]B\)", titles[-1])
    assert recorded["raytrain_cpu_percent"][0] > 0 and recorded["raytrain_memory_bytes"][0] > 10**7
