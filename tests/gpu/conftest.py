import pytest

from raytrain.model.devices import available_gpu
from raytrain.training.capture import sizing
from tests.support.gpus import CARD


@pytest.fixture(autouse=True)
def gpu(monkeypatch, children):
    # The default would not capture runs as short as these.
    for patching in (monkeypatch, children):
        patching.setattr(sizing, "_FEWEST_STEPS", 0)
    if not available_gpu():
        pytest.skip("needs a GPU, or `-p tests.support.simulated_gpu`")


@pytest.fixture
def replays(monkeypatch):
    """Gets an entry for each replay of a graph."""
    seen, replay = [], CARD.CUDAGraph.replay
    monkeypatch.setattr(CARD.CUDAGraph, "replay", lambda self: seen.append(replay(self)))
    return seen
