import numpy as np
import pytest
import torch
from PIL import Image

from raytrain.data.datasets import Arrays, take
from raytrain.errors import InputError
from raytrain.families.diffusion import family as family_module
from raytrain.families.diffusion.family import Diffusion
from raytrain.model.scoring import fixed_draws, render_figures, score
from raytrain.model.splits import DatasetCache
from raytrain.training.loop import Trainer
from tests.support.driving import configured
from tests.support.running import ROOT, load_config


def rng():
    return torch.Generator().manual_seed(0)


def trained(config, data):
    trainer = Trainer(config, data)
    for _ in range(trainer.schedule.total_steps):
        trainer.step()
    return trainer.state.family


def first_batch(tiny, *overrides):
    config, data = tiny(*overrides)
    family = Diffusion(config, data["train"])
    return family, family.draw(take(data["train"], torch.arange(6)), rng())


def test_the_default_loss_is_the_noise_error_summed_over_pixels(tiny):
    family, batch = first_batch(tiny)
    image = batch["image"].clone()
    torch.testing.assert_close(family(batch)["noise"], batch["noise"].square().sum() / 6)
    assert family.default_loss_weights == {"noise": 1, "image": 0}
    assert torch.equal(batch["image"], image)


def test_the_image_term_is_the_error_of_the_clean_estimate(tiny):
    family, batch = first_batch(tiny, "model.target=image", "model.standardize=false")
    torch.testing.assert_close(family(batch)["image"], batch["image"].square().sum() / 6, rtol=1e-4, atol=0)


def test_training_draws_every_time_but_zero(tiny):
    family, _ = first_batch(tiny)
    times = family.draw({"image": torch.zeros(20_000, 1, 1, 1)}, rng())["time"]
    assert times.unique().tolist() == list(range(1, 1000))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["model.target=image", "loss_weights.image=1", "loss_weights.noise=0.01"],
        ["data.as_complex=true", "data.rescale=[1,0.7]", "model.position_map=true"],
    ],
)
def test_training_halves_the_validation_error(tiny, overrides):
    config, data = tiny(*overrides)
    before = score(Diffusion(config, data["train"]), data["val"])["noise_mse"]
    assert score(trained(config, data), data["val"])["noise_mse"] < before / 2


@pytest.mark.parametrize("side", [8, 24])
def test_a_fresh_network_scores_one_at_any_resolution(tiny, side):
    config, data = tiny(f"data.max_side_pixels={side}", "model.eval_min_draws=100")
    metrics = score(Diffusion(config, data["train"]), data["val"])
    assert (metrics["noise_mse"], metrics["geometric_mse"]) == pytest.approx((1, 1), abs=0.06)


def test_the_geometric_error_values_a_gain_alike_at_low_and_at_high_noise(tiny):
    config, data = tiny("model.target=image")
    family = Diffusion(config, data["train"])
    errors, before = family._squared_errors, score(family, data["val"])

    def gains(is_improved):
        family._squared_errors = lambda image, time, noise: (
            errors(image, time, noise) / torch.where(is_improved(time), 4, 1)[:, None, None, None]
        )
        return {name: before[name] / value for name, value in score(family, data["val"]).items()}

    low, high = gains(lambda time: time < 500), gains(lambda time: time >= 500)
    assert (low["geometric_mse"], high["geometric_mse"]) == pytest.approx((2, 2))
    assert (low["noise_mse"], high["noise_mse"]) == pytest.approx((4, 1), rel=0.05)


def test_every_image_counts_once_whatever_its_size(tiny, load, folder):
    for name, count, side, value in [("a", 3, 4, 1.0), ("b", 1, 12, 3.0)]:
        np.save(folder / f"{name}.npy", np.full((count, 1, side, side + 1), value).repeat(2, axis=3))
    np.save(own := folder.parent / "own.npy", np.random.default_rng(0).random((5, 8, 8)))
    data = load(own, f"data.val_path={folder}")
    family = Diffusion(tiny("model.target=image", "model.standardize=false")[0], data["train"])
    assert score(family, data["val"])["image_mse"] == pytest.approx((3 * 1 + 9) / 4, rel=1e-4)


def test_scoring_images_with_other_channels_is_refused(tiny):
    family, _ = first_batch(tiny, "data.as_complex=true")
    with pytest.raises(InputError, match="expected images with 2 channels, found 1"):
        score(family, tiny()[1]["val"])


def test_samples_come_in_the_units_of_the_data(tiny):
    config, _ = tiny("model.target=image")
    images = 1000 + 50 * torch.randn(9, 1, 8, 8, generator=rng())
    samples = Diffusion(config, Arrays(image=images)).sample(1, rng())
    torch.testing.assert_close(samples, images.mean().expand(1, 1, 8, 8))


@pytest.mark.parametrize(("name", "calls"), [("ddim", 4), ("ancestral", 1000)])
def test_each_sampler_takes_its_number_of_steps(tiny, name, calls):
    family, _ = first_batch(tiny, f"model.sampler.name={name}")
    times = []
    family.predict_noise = lambda noisy, time: times.append(time) or noisy
    assert family.sample(1, rng()).isfinite().all()
    assert len(times) == calls


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_predict_writes_samples_and_a_sheet(tiny, tmp_path, channels):
    family = Diffusion(tiny()[0], Arrays(image=torch.rand(4, channels, 8, 6, generator=rng())))
    with fixed_draws(family) as draws:
        family.predict(None, draws, tmp_path)
    samples = np.load(tmp_path / "samples.npy")
    assert (samples.shape, samples.dtype) == ((3, channels, 8, 6), np.float32)
    with Image.open(tmp_path / "samples.png") as sheet:
        assert sheet.size == (2 * 6, 2 * 8)


def test_the_figure_shows_complex_images_of_mixed_sizes(tiny):
    config, data = tiny("data.as_complex=true", "data.rescale=[0.5,1]")
    assert render_figures(Diffusion(config, data["train"]), data["val"])["samples"].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.norm_groups=32", "multiple of model.norm_groups"),
        ("model.multipliers=[]", "model.multipliers"),
        ("model.multipliers=[1,1,1,1,1]", "at least 16 pixels.*found 8x7"),
        ("model.dropout=1", "model.dropout"),
        ("model.sampler.steps=1001", "model.sampler.steps"),
        ("model.sampler.eta=1.5", "model.sampler.eta"),
        ("data.rescale=[0]", "data.rescale"),
        ("data.key=images", "data.key needs data.path"),
    ],
)
def test_bad_settings_are_refused(tiny, override, message):
    with pytest.raises(InputError, match=message):
        tiny(override)


@pytest.mark.slow
def test_the_shipped_config_draws_varied_brain_slices():
    config = load_config("diffusion")
    data = Diffusion.load_data(config)
    real = data["train"].tensors["image"].flatten(1)
    nearest = torch.cdist(trained(config, data).sample(32, rng()).flatten(1), real).min(dim=1)
    # The mean slice is the best that a model which ignores its input can draw.
    assert nearest.values.mean() < 0.5 * (real - real.mean(dim=0)).norm(dim=1).mean()
    assert len(nearest.indices.unique()) >= 8


def test_joining_passes_as_a_gpu_does_changes_no_score(monkeypatch):
    config = configured("model={width: 8, eval_min_draws: 70}", config=ROOT / "configs/diffusion.yaml")
    trainer = Trainer(config, DatasetCache().load(config))
    trainer.step()
    apart = score(trainer.state.family, trainer.data["val"])
    monkeypatch.setitem(family_module._JOINED_PASSES, "cpu", 8)
    assert score(trainer.state.family, trainer.data["val"]) == pytest.approx(apart, rel=1e-4)
