"""Which checks go to a worker. A runner in this process stands in for it."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from raytrain.errors import InputError
from raytrain.trainables.family import trainable as module
from raytrain.trainables.family.trainable import FamilyTrainable
from tests.support.driving import runner_on
from tests.support.running import TOY
from tests.support.toy import Toy


class NeedsGpu(Toy):
    def forward(self, batch):
        raise RuntimeError("no GPU")


class ReadsFolder(Toy):
    @staticmethod
    def load_data(config):
        x = torch.from_numpy(np.concatenate([np.load(file) for file in config.data.path.iterdir()])).float()
        return dict.fromkeys(["train", "val"], TensorDataset(x, x[:, :1]))


class Checker:
    """`results` has the answers of the worker."""

    def __init__(self, is_on_cluster, on_arrival=lambda: None):
        self.is_on_cluster, self.on_arrival, self.results = is_on_cluster, on_arrival, []

    def answer(self, trainable, request, on_worker=False):
        if on_worker:
            self.on_arrival()
        result = runner_on().run(pickle.loads(pickle.dumps(request)))
        self.results += [result] * on_worker
        return result


def preflight(checker=None, **values):
    return FamilyTrainable(TOY, values, checker or Checker(False)).preflight()


@pytest.mark.parametrize(
    ("is_on_cluster", "ballast_mb", "requests"), [(True, 1, 0), (True, 3, 1), (False, 3, 0)]
)
def test_only_a_large_model_on_a_cluster_is_checked_on_a_worker(
    monkeypatch, is_on_cluster, ballast_mb, requests
):
    monkeypatch.setattr(module, "_DRIVER_MODEL_BYTES", 2.5 * 2**20)
    checker, model = Checker(is_on_cluster), {"ballast_mb": ballast_mb}
    assert preflight(checker, model=model) == preflight(model=model)
    assert len(checker.results) == requests


def test_a_workers_warnings_come_back_with_its_answer(monkeypatch):
    monkeypatch.setattr(module, "_DRIVER_MODEL_BYTES", 0)
    preflight(checker := Checker(is_on_cluster=True), family=f"{__name__}:NeedsGpu")
    assert checker.results[0].warnings == [
        "forward fails in a check on the CPU, and may in training: RuntimeError: no GPU"
    ]


def test_a_missing_file_is_looked_for_on_a_worker_only_on_a_cluster(tmp_path):
    data = {"path": str(tmp_path / "x.npy")}
    with pytest.raises(InputError, match="no such file or folder"):
        preflight(Checker(is_on_cluster=False), data=data)
    checker = Checker(True, on_arrival=lambda: np.save(tmp_path / "x.npy", np.ones((92, 3))))
    assert preflight(checker, data=data) == preflight(data=data)
    assert len(checker.results) == 1


def test_an_empty_folder_goes_to_a_worker_however_the_loader_would_fail(tmp_path):
    checker = Checker(True, on_arrival=lambda: np.save(tmp_path / "x.npy", np.ones((92, 3))))
    values = {"family": f"{__name__}:ReadsFolder", "data": {"path": str(tmp_path)}}
    assert preflight(checker, **values) == preflight(**values)
    assert len(checker.results) == 1


def test_other_bad_input_is_refused_without_a_worker():
    with pytest.raises(InputError, match="is not a loss term"):
        preflight(checker := Checker(is_on_cluster=True), loss_weights={"sise": 1.0})
    assert not checker.results
