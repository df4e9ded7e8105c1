"""The limits that docs/search-spaces.md states for noticing changed data."""

import torch
from torch.utils.data import TensorDataset

from raytrain.data import fingerprints
from tests.support.running import ROOT


def test_only_files_that_fit_the_budget_are_compared_by_content(tmp_path, monkeypatch):
    assert f"up to {fingerprints._HASHED_BYTES // 2**20} MiB" in (ROOT / "docs/search-spaces.md").read_text()
    monkeypatch.setattr(fingerprints, "_HASHED_BYTES", 10)

    def digest(**edits):
        for name, content in ({"a": "123456", "b": "123456", "c": "1234"} | edits).items():
            (tmp_path / name).write_text(content)
        return fingerprints.digest_of([tmp_path])

    edits = [{"a": "654321"}, {"b": "654321"}, {"b": "1234567"}, {"c": "4321"}]
    assert [digest(**edit) != digest() for edit in edits] == [True, False, True, True]


def test_the_checksum_sees_the_magnitudes_of_256_items():
    def checksum(index, value):
        items = torch.ones(512)
        items[index] = value
        return fingerprints.checksum_of({"train": TensorDataset(items)})

    assert [checksum(*edit) != checksum(0, 1) for edit in [(2, 5), (1, 5), (2, -1)]] == [True, False, False]
