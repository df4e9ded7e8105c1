import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from raytrain.data.datasets import Arrays
from raytrain.data.points.files import read_points
from raytrain.errors import InputError, RunError
from raytrain.families.pdmp.family import Pdmp
from raytrain.model.scoring import render_figures, score
from raytrain.training.loop import Trainer
from tests.support.running import load_config

TINY = Path(__file__).with_name("tiny.yaml")
PROCESSES = ["model.process=zigzag", "model.process=rhmc", "model.process=bps"]
every_model = pytest.mark.parametrize("model", [*PROCESSES, "model.process=rhmc model.vae.enabled=true"])


def start(overrides="", name=TINY):
    config = load_config(name, overrides.split())
    return Trainer(config, Pdmp.load_data(config))


def finish(trainer):
    for _ in range(trainer.schedule.total_steps):
        trainer.step()
    return trainer


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def on_points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start_on(points, overrides=""):
        np.save("points.npy", points)
        return start(f"data.path=points.npy {overrides}")

    return start_on


def reference_mmds(trainer):
    """Of a Gaussian fitted to the training points, and of those points themselves."""
    train = trainer.data["train"].tensors["point"]
    covariance, count = train.T.cov().numpy(), trainer.config.model.eval_samples
    gaussian = np.random.RandomState(0).multivariate_normal(train.mean(0).numpy(), covariance, count)
    return [
        trainer.state.family.mmd_to(points, trainer.data["val"])
        for points in (torch.from_numpy(gaussian), train)
    ]


def test_published_parameter_count():
    assert sum(p.numel() for p in start(name="pdmp_published").state.family.parameters()) == 44_452


def test_every_ratio_starts_at_the_published_value():
    ratios = start().state.family.ratios(torch.randn(5, 2), torch.rand(5))
    torch.testing.assert_close(ratios, torch.full((5, 2, 2), 3.4657), atol=1e-4, rtol=0)


def test_splits_share_no_point():
    splits = {name: split.tensors["point"] for name, split in start().data.items()}
    assert {name: len(points) for name, points in splits.items()} == {"train": 1841, "val": 614, "test": 614}
    distinct = [len(points.unique(dim=0)) for points in splits.values()]
    assert len(torch.cat(list(splits.values())).unique(dim=0)) == sum(distinct)


def test_vae_is_a_second_model_with_its_own_rate():
    trainer = start("model.process=bps model.vae.enabled=true optim.models.vae.lr=0.5")
    assert {name: each.settings[0]["lr"] for name, each in trainer.state.optimizers.items()} == {
        "flow": 0.02,
        "vae": 0.5,
    }


@every_model
def test_draws_are_row_wise_and_leave_the_batch_alone(model):
    trainer = start(model)
    points = trainer.data["train"].tensors["point"][:32]
    others = torch.cat([points[:16], 3 * points[16:]])
    original = points.clone()
    first, second = (trainer.state.family.draw({"point": batch}, seeded()) for batch in (points, others))
    assert all(first[name][:16].equal(second[name][:16]) for name in first)
    assert points.equal(original)


@every_model
def test_nan_weights_give_no_score_and_no_samples(model, tmp_path):
    trainer = start(model)
    for parameter in trainer.state.family.parameters():
        parameter.data.fill_(math.nan)
    metrics = score(trainer.state.family, trainer.data["val"])
    assert math.isnan(metrics["cross_entropy"]) and math.isnan(metrics["mmd"])
    with pytest.raises(RunError, match="NaN"):
        trainer.state.family.predict(None, seeded(), tmp_path)


@pytest.mark.parametrize(
    "process", [PROCESSES[0], *(pytest.param(slower, marks=pytest.mark.slow) for slower in PROCESSES[1:])]
)
def test_two_clusters_are_learned(process, on_points):
    random = np.random.RandomState(0)
    points = random.choice([-1, 1], (2000, 1)) + 0.1 * random.randn(2000, 1)
    trainer = on_points(
        points, f"{process} train.steps=600 train.batch_size=400 optim.lr=0.01 model.sampler.steps=20"
    )
    samples = finish(trainer).state.family.sample(1000, seeded())
    # A fitted Gaussian puts 38 % there.
    assert (samples.abs() < 0.5).float().mean() < 0.15
    assert (samples > 0).float().mean() == pytest.approx(0.5, abs=0.1)


def test_the_kernel_does_not_widen_with_the_samples():
    trainer = start()
    points = trainer.data["val"].tensors["point"]
    near, far, farther = (
        trainer.state.family.mmd_to(points + shift, trainer.data["val"]) for shift in (0, 300, 600)
    )
    assert near == pytest.approx(0, abs=1e-6)
    assert far == pytest.approx(farther, rel=1e-3)


@pytest.mark.parametrize("process", PROCESSES)
@pytest.mark.parametrize("dim", [1, 5])
def test_predict_writes_points_in_the_units_of_the_data(process, dim, on_points, tmp_path):
    trainer = on_points(1.7e9 + np.random.RandomState(0).randn(100, dim), f"{process} model.sampler.steps=2")
    trainer.state.family.predict(None, seeded(), tmp_path)
    samples = np.load(tmp_path / "samples.npy")
    assert samples.shape == (100, dim)
    # float32 has steps of 128 at this size.
    assert np.abs(samples - 1.7e9).max() < 8
    assert 0.5 < samples.std() < 2
    np.testing.assert_array_equal(read_points(tmp_path / "samples.csv"), samples)


def test_a_constant_coordinate_stays_constant(on_points):
    trainer = finish(on_points(np.c_[np.linspace(0, 1, 50), np.full(50, 0.1)], "train.steps=2"))
    np.testing.assert_allclose(trainer.state.family.sample(20, seeded())[:, 1], 0.1)
    assert not trainer.state.counters.reset_steps


def test_samples_may_reach_a_distant_cluster():
    points = torch.cat([torch.zeros(198, 1), torch.full((2, 1), 50.0)])
    family = Pdmp(load_config(TINY), Arrays(point=points))
    assert float(family.mean + family.std * family.max_deviations) == pytest.approx(50)


@pytest.mark.parametrize(("dim", "names"), [(1, {"marginals"}), (3, {"marginals", "samples"})])
def test_figures(dim, names, on_points):
    trainer = on_points(np.random.RandomState(0).randn(50, dim))
    figures = render_figures(trainer.state.family, trainer.data["val"])
    assert figures.keys() == names
    assert all(picture.startswith(b"\x89PNG") for picture in figures.values())


def test_points_of_another_dimension_are_refused():
    with pytest.raises(InputError, match=r"2 coordinates.*found 3"):
        score(start().state.family, Arrays(point=torch.randn(30, 3)))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.vae.enabled=true", "needs model.process=rhmc or bps"),
        ("model.refresh_rate=0", "model.refresh_rate must be above 0"),
        ("model.sampler.steps=0", "model.sampler.steps must be above 0"),
        ("data.columns=[x,x]", "each once"),
        ("data.decimal=comma", "needs data.path"),
    ],
)
def test_bad_settings_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_config(TINY, [override])


def test_only_the_flow_needs_zuko(monkeypatch):
    monkeypatch.setitem(sys.modules, "zuko", None)
    start().step()
    with pytest.raises(InputError, match="pip install zuko"):
        load_config(TINY, ["model.process=rhmc"])


@pytest.mark.slow
def test_the_small_config_gets_two_thirds_of_the_way_from_a_gaussian_to_the_training_points():
    trainer = finish(start(name="pdmp"))
    gaussian, own = reference_mmds(trainer)
    assert trainer.score_weight_sets()["ema_0.99"]["mmd"] < gaussian - 2 / 3 * (gaussian - own)
