import pytest

from raytrain.cluster import gauges
from raytrain.state.messages import ScriptStatus, WorkerResult


@pytest.fixture
def recorded(monkeypatch):
    """What reaches a stand-in for Ray's gauges."""
    recorded = {}

    class Gauge:
        def __init__(self, name, *rest):
            self.name = name

        def set(self, value, tags):
            recorded[self.name] = value, tags

    monkeypatch.setattr(gauges, "Gauge", Gauge)
    monkeypatch.setattr(gauges.Gauges, "_refresh", lambda self: None)
    return recorded


@pytest.mark.parametrize(
    ("folder", "tag"), [("modèle", "mod%C3%A8le"), ("lr 10% (a)", "lr 10% (a)"), ("a" * 250, "a" * 200)]
)
def test_a_folders_name_becomes_a_tag_that_ray_takes(recorded, folder, tag):
    gauges.Gauges(gauges.as_tag(folder)).update("slot", "t001", WorkerResult(step=4))
    assert recorded["raytrain_step"] == (4, {"sweep": tag, "trial": "t001"})


@pytest.mark.parametrize("method", ["__init__", "set"])
def test_a_fault_in_rays_metrics_warns_once(recorded, monkeypatch, capsys, method):
    def broken(*arguments):
        raise RuntimeError("no agent")

    monkeypatch.setattr(gauges.Gauge, method, broken)
    own = gauges.Gauges("sweep")
    for step in (1, 2):
        own.update("slot", "t001", WorkerResult(step=step))
    assert capsys.readouterr().err == "Warning: cannot export metrics to Ray: RuntimeError: no agent\n"


def test_a_script_has_no_nan_resets(recorded):
    gauges.Gauges("sweep").update("slot", "t001", WorkerResult(step=4, script=ScriptStatus()))
    assert list(recorded) == ["raytrain_step"]


def test_a_workers_title_is_one_word_that_names_its_pack():
    assert gauges.process_title("my sweep", ["t001"], 1) == "ray::my_sweep/t001/rank1"
    assert gauges.process_title("s", [f"t00{n}" for n in range(5)], None) == "ray::s/t000+t001+t002+2more"
