"""Tensors that training leaves alone are stored once for a whole sweep."""

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray import tune
from torch import nn

import raytrain
from raytrain.model.inference import evaluate
from raytrain.reporting.joining import joined
from tests.support.driving import assert_identical
from tests.support.running import rows, state_in, sweep_here, train_here
from tests.support.toy import Toy

pytestmark = pytest.mark.in_process

SPACE = {"optim.lr": tune.loguniform(1e-3, 0.3)}
BACKBONE_BYTES = 4 * 3 * 2**17


class Backed(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.backbone = nn.Linear(3, 2**17, bias=False).requires_grad_(False)

    def forward(self, batch):
        x, y = batch
        return super().forward((x @ self.backbone.weight[:3], y))


class Drifting(Backed):
    """Changes its untrained tensor late, behind autograd's back."""

    def forward(self, batch):
        if self.training and self.calls == 20:
            self.backbone.weight.data.mul_(0.9)
        return super().forward(batch)


def named(family):
    return f"family={__name__}:{family.__name__}"


def test_a_frozen_backbone_is_stored_once_and_the_model_folder_is_whole(tmp_path):
    state = sweep_here(tmp_path, SPACE, named(Backed), trials=6, scheduler="pbt")
    large = [p.parent.name for p in tmp_path.rglob("*.safetensors") if p.stat().st_size > BACKBONE_BYTES]
    assert sorted(large) == ["best", "frozen"]
    assert raytrain.load(tmp_path / "best").backbone.weight.shape == (2**17, 3)
    assert evaluate(tmp_path / "best", [], "val")["objective"] == state.winner().objective


@pytest.mark.parametrize("family", [Backed, Drifting])
def test_a_run_resumes_exactly_whether_or_not_its_backbone_stays_frozen(tmp_path, family):
    settings = [named(family), "optim.schedule.name=constant", "train.eval_every_steps=6"]
    train_here(tmp_path / "whole", *settings, "train.steps=42")
    for steps in (30, 42):
        train_here(tmp_path / "halves", *settings, f"train.steps={steps}")
    assert rows(tmp_path / "halves", "history") == rows(tmp_path / "whole", "history")
    assert_identical(*(raytrain.load(tmp_path / name / "best").state_dict() for name in ("halves", "whole")))


def test_a_damaged_frozen_file_costs_time_but_no_result(tmp_path, capsys):
    settings = [named(Backed), "optim.schedule.name=constant", "train.eval_every_steps=6"]
    train_here(tmp_path / "whole", *settings, "train.steps=42")
    train_here(tmp_path / "out", *settings, "train.steps=30")
    (frozen,) = (tmp_path / "out/frozen").iterdir()
    frozen.write_bytes(frozen.read_bytes()[:-1])
    train_here(tmp_path / "out", *settings, "train.steps=42")
    assert f"frozen/{frozen.name} is missing or damaged" in capsys.readouterr().err
    assert rows(tmp_path / "out", "history") == rows(tmp_path / "whole", "history")
    objective = state_in(tmp_path / "whole").winner().objective
    assert evaluate(tmp_path / "out/best", [], "val")["objective"] == objective


_TENSORS = st.dictionaries(
    st.sampled_from("abcdef"),
    st.builds(
        lambda size, start, kind: (torch.arange(size) + start).to(kind),
        st.integers(0, 9),
        st.integers(0, 9),
        st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.uint8, torch.bool]),
    ),
)


@given(_TENSORS, _TENSORS, st.integers(1, 40))
def test_joining_files_in_pieces_gives_the_union_of_their_tensors(first, second, piece):
    files = [safetensors.torch.save(tensors) for tensors in (first, second)]
    whole = b"".join(joined([iter([f[at : at + piece] for at in range(0, len(f), piece)]) for f in files]))
    assert_identical(safetensors.torch.load(whole), first | second)
