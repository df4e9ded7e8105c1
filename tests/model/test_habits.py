"""Models as people write them: pretrained, adapted, normalised, quantised, and started from a file."""

import copy
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import raytrain
from raytrain.errors import InputError
from raytrain.model.inference import evaluate
from raytrain.model.scoring import score
from tests.support.driving import assert_identical, configured, finish, trained
from tests.support.running import train_here
from tests.support.toy import Toy


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.update = nn.Parameter(torch.randn(3, 8), False), nn.Parameter(torch.zeros(3, 8))
        self.is_folded = False

    def train(self, mode=True):
        if mode == self.is_folded:
            self.base.data += -self.update.detach() if mode else self.update.detach()
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ (self.base if self.is_folded else self.base + self.update)


class Adapted(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.body[0] = Folding()


class Spectral(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        nn.utils.parametrizations.spectral_norm(self.body[0])
        nn.utils.spectral_norm(self.head)


class Quantised(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.body.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
            torch.ao.quantization.prepare_qat(self.body, inplace=True)


class OddBuffers(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.register_buffer("rows", torch.eye(3).to_sparse_csr())
        self.register_buffer("ones", torch.ones(1).expand(3))
        self.register_buffer("phase", torch.tensor([1j], dtype=torch.complex128))
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, batch):
        x, y = batch
        if self.training:
            self.seen, self.phase = torch.cat([self.seen, y.mean()[None]]), self.phase * 1j
        x = (self.rows @ (self.graph @ x.T)).T * self.ones
        return super().forward((x + 0.1 * self.seen.sum().tanh() + 0.1 * self.phase.real.float(), y))


class Penalised(Toy):
    def forward(self, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self.head(self.body(x)).sum(), x, create_graph=True)
        return super().forward(batch) | {"slope": slope.square().mean()}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("family", [Adapted, Spectral, Quantised, OddBuffers, Penalised])
def test_it_trains_resumes_and_exports_what_was_scored(tmp_path, capsys, family):
    config = configured("train.checkpoint_every_steps=3", "model.nan_loss_at=[2]", family=family)
    calm = configured("train.checkpoint_every_steps=3", family=family)
    whole = finish(config)
    assert whole.last.reset_steps == [2] and whole.evaluations[-1].objective < whole.evaluations[0].objective
    assert finish(calm, finish(config, until=6).last.checkpoint).history == whole.history[1:]
    summary = train_here(tmp_path, f"family={__name__}:{family.__name__}")
    assert evaluate(tmp_path / "best", [], "val")["objective"] == pytest.approx(
        summary["objective"], rel=1e-6
    )
    assert "\nWarning" not in "\n" + capsys.readouterr().err


def test_folding_an_adapter_for_evaluation_leaves_the_frozen_weight_as_it_was():
    config = configured(family=Adapted)
    assert torch.equal(
        finish(config).state["weights/other/body.0.base"], trained(config).state.family.body[0].base
    )


def test_unit_vectors_are_not_averaged():
    state = trained(configured(family=Spectral), 9).state
    live = {name: buffer.clone() for name, buffer in state.family.named_buffers() if buffer.numel() > 1}
    with state.using("ema_0.9"):
        assert_identical({name: state.family.get_buffer(name) for name in live}, live)


def from_pretrained():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).eval()


def freeze_statistics(module):
    module[1].eval()
    return module


class Pretrained(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.tuned, self.frozen = from_pretrained(), from_pretrained().requires_grad_(False)
        self.partly, self.chosen = from_pretrained(), from_pretrained().eval()
        self.partly[1].requires_grad_(False)
        self.picked, self.overridden = freeze_statistics(from_pretrained().train()), from_pretrained()
        self.headless, self.switched = nn.Sequential(*from_pretrained()), from_pretrained().train()
        self.frozen_headless = nn.Sequential(*from_pretrained()).requires_grad_(False)
        self.switched.train(False)

    def train(self, mode=True):
        super().train(mode)
        self.overridden[2].eval()


def test_trainable_parts_train_in_training_mode_unless_someone_chose_otherwise():
    trainer = trained(configured(family=Pretrained))
    for _ in range(2):
        modes = {
            name: [int(layer.training) for layer in part]
            for name, part in list(trainer.state.family.named_children())[2:]
        }
        assert modes == {
            "tuned": [1, 1, 1],
            "frozen": [0, 0, 0],
            "partly": [1, 0, 1],
            "chosen": [0, 0, 0],
            "picked": [1, 0, 1],
            "overridden": [1, 1, 0],
            "headless": [1, 1, 1],
            "switched": [0, 0, 0],
            "frozen_headless": [0, 0, 0],
        }
        trainer.score_weight_sets()


class Watching(Toy):
    def forward(self, batch):
        vars(self).setdefault("passes", set()).add((len(batch[0]), torch.is_autocast_enabled("cpu")))
        return super().forward(batch)


class Contrastive(Watching):
    def forward(self, batch):
        hidden = self.body(batch[0])
        return super().forward(batch) | {"mse": F.cross_entropy(hidden @ hidden.T, torch.arange(len(hidden)))}


class Masked(Toy):
    """Its items weigh differently, and are sorted so that the first weigh alike."""

    def forward(self, batch):
        errors = (self.head(self.body(batch[0])) - batch[1]).square()
        weights = 1 + 9 * (batch[1] > 0.5)
        return {"mse": (weights * errors).sum() / weights.sum()}

    @staticmethod
    def load_data(config):
        x, y = Toy.load_data(config)["train"].tensors
        return dict.fromkeys(["train", "val"], TensorDataset(x[y[:, 0].argsort()], y.sort(0).values))


class LogsRoot(Toy):
    def forward(self, batch):
        terms = super().forward(batch)
        raytrain.log({"rmse": terms["mse"].sqrt(), "train_only": 1, "lr": 2})
        return terms


def test_the_default_evaluation_takes_no_more_at_once_than_training_and_uses_its_precision():
    trainer = trained(configured("train={batch_size: 6, micro_batches: 2, precision: bf16}", family=Watching))
    trainer.score_weight_sets()
    assert trainer.state.family.passes == {(3, True), (1, True)}


@pytest.mark.parametrize("family", [Watching, Contrastive, Masked, LogsRoot])
def test_the_default_evaluation_does_not_follow_the_batch_size(family):
    small, large = (trained(configured(f"train.batch_size={n}", family=family)) for n in (4, 64))
    assert score(small.state.family, small.data["train"]) == pytest.approx(
        score(large.state.family, large.data["train"])
    )


class Late(Toy):
    def forward(self, batch):
        self.register_buffer("cache", torch.ones(1))
        return super().forward(batch)


def test_a_buffer_that_appears_in_training_is_refused_by_name():
    with pytest.raises(InputError, match="cache is new in the state dict"):
        trained(configured(family=Late), 1).state.save()


class Twins(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.target = copy.deepcopy(self.head).requires_grad_(False)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


SOURCE = trained(configured("seed=7")).state.family
WHOLE, BODY, HEAD = (copy.deepcopy(part.state_dict()) for part in (SOURCE, SOURCE.body, SOURCE.head))
OPTIMIZER = {"state": {0: {"step": torch.ones(())}}, "param_groups": []}


@pytest.mark.parametrize(
    ("name", "content", "parts", "loaded"),
    [
        ("a.pt", WHOLE, None, ["body", "head"]),
        ("a.safetensors", WHOLE, None, ["body", "head"]),
        ("a.pth", BODY, None, ["body"]),
        (
            "a.ckpt",
            {"epoch": 3, "state_dict": prefixed("module._orig_mod.", BODY), "loss": torch.ones(())},
            None,
            ["body"],
        ),
        ("a.pt", {"body": BODY, "head": HEAD, "optimizer": OPTIMIZER}, None, ["body", "head"]),
        ("a.pt", prefixed("encoder.", BODY) | {"fc.weight": torch.ones(9, 9)}, "[body]", ["body"]),
        ("a.pt", WHOLE, "[target, body.0]", ["body", "target"]),
    ],
)
def test_init_from_finds_the_place_of_a_files_tensors(tmp_path, name, content, parts, loaded):
    save = safetensors.torch.save_file if name.endswith("safetensors") else torch.save
    save(content, tmp_path / name)
    start = f"train={{init_from: {tmp_path / name}, init_parts: {parts or 'null'}}}"
    family, fresh = (
        trained(configured(start, family=Twins)).state.family,
        trained(configured(family=Twins)).state.family,
    )
    for part, source in {"body": BODY, "head": HEAD, "target": HEAD}.items():
        expected = source if part in loaded else getattr(fresh, part).state_dict()
        assert_identical(getattr(family, part).state_dict(), expected)


@pytest.mark.parametrize(
    ("content", "parts", "message"),
    [
        (HEAD, "null", "fits head and target: name one in train.init_parts"),
        (
            WHOLE | {"head.bias": torch.ones(2)},
            "null",
            r"1 of the 4 tensors .* head.bias has shape \[1\], not \[2\]",
        ),
        (WHOLE | {"fc.bias": torch.ones(2)}, "null", "the model has no fc.bias"),
        (BODY, "[head]", r"no tensor of shape \[1, 8\] for head.weight"),
        (WHOLE, "[haed]", "did you mean 'head'"),
        (nn.Linear(1, 1), "null", "holds the object torch.nn.modules.linear.Linear"),
        ([1, 2], "null", "holds no state dict"),
    ],
)
def test_a_file_that_does_not_fit_is_explained(tmp_path, content, parts, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        trained(configured(f"train={{init_from: {tmp_path}/a.pt, init_parts: {parts}}}", family=Twins))


def test_a_model_that_started_from_a_file_says_so_and_loads_without_it(tmp_path, capsys):
    torch.save(BODY, tmp_path / "a.pt")
    train_here(tmp_path / "out", f"train.init_from={tmp_path}/a.pt")
    assert "2 of the model's 4 tensors, but not head.weight" in capsys.readouterr().err
    (tmp_path / "a.pt").unlink()
    assert raytrain.load(tmp_path / "out/best").head.out_features == 1


class FromLightning(Toy):
    stages = {"one": ["body"], "two": ["head"]}

    def training_step(self, batch, index): ...
    def on_train_epoch_end(self): ...
    def configure_optimizers(self): ...

    def forward(self, batch, step=None):
        return super().forward(batch)


class Namesakes(Toy):
    """Uses the names of the optional members for other things."""

    lr_factor = 2.0

    def __init__(self, config, train):
        super().__init__(config, train)
        self.stages = nn.ModuleList([nn.Identity()])
        self.register_buffer("loss_counts", torch.zeros(2), persistent=False)

    def training_step(self, batch):
        return super().forward(batch)

    def forward(self, batch, stage=1):
        return self.training_step(batch)


def test_members_that_are_not_used_are_named_and_change_nothing(tmp_path, capsys):
    expected = train_here(tmp_path / "toy")["objective"]
    assert train_here(tmp_path / "a", f"family={__name__}:Namesakes")["objective"] == expected
    assert "Warning" not in capsys.readouterr().err
    assert train_here(tmp_path / "b", f"family={__name__}:FromLightning")["objective"] == expected
    printed = capsys.readouterr().err
    for name in ("training_step", "on_train_epoch_end", "configure_optimizers", "stages"):
        assert f"FromLightning.{name} is not used" in printed
    assert "forward is given no step" in printed
