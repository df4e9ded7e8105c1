import pytest

from raytrain.model.devices import available_gpu
from raytrain.training.capture import sizing
from tests.support import gpus
from tests.support.children import Tally


@pytest.fixture(autouse=True)
def gpu(monkeypatch, children):
    # The default would not capture runs as short as these.
    for patching in (monkeypatch, children):
        patching.setattr(sizing, "_FEWEST_STEPS", 0)
    if not available_gpu():
        pytest.skip("needs a GPU, or `-p tests.support.simulated_gpu`")


@pytest.fixture
def replays(monkeypatch, children, tmp_path_factory):
    """Gets an entry for each replay of a graph, in this process or in a trial's."""
    tally = Tally(tmp_path_factory.mktemp("replays") / "tally")

    def count(set_attribute=setattr):
        replay = gpus.CARD.CUDAGraph.replay
        set_attribute(gpus.CARD.CUDAGraph, "replay", lambda self: (tally.add(), replay(self))[1])

    count(monkeypatch.setattr)
    children.call(count)
    return tally
