import pytest

from raytrain.model.devices import available_gpu
from tests.support.gpus import CARD


@pytest.fixture(autouse=True)
def gpu():
    if not available_gpu():
        pytest.skip("needs a GPU, or `-p tests.support.simulated_gpu`")


@pytest.fixture
def replays(monkeypatch):
    """Gets an entry for each replay of a graph."""
    seen, replay = [], CARD.CUDAGraph.replay
    monkeypatch.setattr(CARD.CUDAGraph, "replay", lambda self: seen.append(replay(self)))
    return seen
