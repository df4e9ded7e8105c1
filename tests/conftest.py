import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# As in a worker with one CPU. Sums then come out alike in this process and in those that it starts.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

HUB_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "examples", tmp_path_factory.mktemp("copy") / "examples"
    )
    subprocess.run([sys.executable, folder / "stream/make_shards.py"], check=True)
    return folder


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if not pytest.importorskip("huggingface_hub").try_to_load_from_cache(HUB_MODEL, "model.safetensors"):
        pytest.skip("needs the model that `make setup-examples` downloads")


@pytest.fixture(scope="session", autouse=True)
def warm_parents():
    from raytrain.driver import run
    from tests.support.children import use_preload_of_tests

    use_preload_of_tests()
    # A command that is meant for Ray would end the parent with torch, which the next test has to import anew.
    run.cool_down = lambda: None


@pytest.fixture(scope="module", autouse=True)
def earlier_families_forgotten():
    """A trial's process knows one family. Here each checkpoint would search the globals of all so far."""
    from raytrain.model import lookup, user_modules

    user_modules._sources.clear()
    lookup.find_family.cache_clear()


@pytest.fixture
def children(monkeypatch, tmp_path_factory):
    from tests.support.children import Children

    return Children(monkeypatch, tmp_path_factory.mktemp("tallies"))


@pytest.fixture(autouse=True)
def in_process(request):
    from tests.support.in_process import trials_in_this_process

    marks = {mark.name for mark in request.node.iter_markers()}
    is_wanted = "in_process" in marks and "forks" not in marks and "children" not in request.fixturenames
    with trials_in_this_process() if is_wanted else nullcontext():
        yield
