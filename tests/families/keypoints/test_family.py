from pathlib import Path

import numpy as np
import pytest
import torch

from raytrain.data.datasets import take
from raytrain.errors import InputError
from raytrain.families.keypoints.family import Keypoints
from raytrain.families.keypoints.metrics import tracking_metrics
from raytrain.model.scoring import fixed_draws, render_figures, score
from raytrain.training.loop import Trainer
from tests.support.running import load_config

TINY = Path(__file__).with_name("tiny.yaml")


def trained(*overrides, steps=3, name=TINY):
    config = load_config(name, overrides)
    trainer = Trainer(config, Keypoints.load_data(config))
    for _ in range(steps):
        trainer.step()
    return trainer


def everything(data):
    return take(data, torch.arange(len(data)))


def stand_ins(*shape):
    return [{"frames": torch.rand(3, *shape)} for _ in range(2)]


@pytest.fixture(scope="module")
def trainer():
    return trained()


@pytest.fixture
def grey_video(tmp_path):
    """Without sites, and of a size that no stride divides."""
    np.save(tmp_path / "grey.npy", np.random.default_rng(0).random((20, 5, 27, 35)))
    return f"data.path={tmp_path / 'grey.npy'}"


@pytest.mark.parametrize(
    ("architecture", "options", "count"),
    [
        ("basic", False, 322_051),
        ("keynet", False, 2_398_657),
        ("dsae", False, 479_137),
        ("keynet", True, 2_398_657 + 1 + 3 * 64 * 64),
    ],
)
def test_published_parameter_counts(architecture, options, count):
    overrides = [f"model.{key}={options}" for key in ("learn_heatmap_std", "background_bias")]
    config = load_config("keypoints_published", [f"model.architecture={architecture}", *overrides])
    family = Keypoints(config, stand_ins(3, 256, 256))
    assert sum(parameter.numel() for parameter in family.parameters()) == count


@pytest.mark.parametrize("architecture", ["basic", "keynet", "dsae"])
def test_every_parameter_gets_a_gradient_at_odd_sizes(architecture):
    overrides = ["model.decoder_widths=[4,4,4]", "model.output_pixels=[9,13]"]
    config, items = (
        load_config(TINY, [f"model.architecture={architecture}", *overrides]),
        stand_ins(1, 27, 35),
    )
    family = Keypoints(config, items)
    sum(family(everything(items)).values()).backward()
    assert [name for name, parameter in family.named_parameters() if parameter.grad is None] == []
    assert family.decoder(torch.zeros(2, 4, 2)).shape == (2, 1, 9, 13)


def test_the_loss_falls():
    trainer = trained(steps=0)
    before = trainer.score_weight_sets()["raw"]["reconstruction_mse"]
    for _ in range(40):
        trainer.step()
    assert trainer.score_weight_sets()["raw"]["reconstruction_mse"] < before / 2


def test_evaluation_equals_one_pass_over_the_whole_split(trainer):
    data = trainer.data["val"]
    batch = everything(data)
    with fixed_draws(trainer.state.family):
        expected = {f"{name}_mse": float(term) for name, term in trainer.state.family(batch).items()}
        expected |= tracking_metrics(trainer.state.family.encoder(batch["frames"][:, 0]), batch["sites"])
    scores = {name: v for name, v in score(trainer.state.family, data).items() if "untrained" not in name}
    assert scores == pytest.approx(expected, rel=1e-3)


def test_noise_reaches_the_inputs_but_neither_the_targets_nor_the_batch(trainer):
    batch = everything(trainer.data["val"])
    with fixed_draws(trainer.state.family) as rng:
        drawn = trainer.state.family.draw(batch, rng)
        loud = drawn | {"noise": drawn["noise"] * 1000}
        clean_terms, loud_terms = trainer.state.family(batch), trainer.state.family(loud)
    assert "noise" not in batch
    assert torch.equal(batch["frames"], everything(trainer.data["val"])["frames"])
    assert float(drawn["noise"].std()) == pytest.approx(0.001, rel=0.02)
    assert loud_terms["velocity"] > 10 * clean_terms["velocity"]
    # Noise of variance 1 in the targets would add 0.25 after the resize.
    assert loud_terms["reconstruction"] < clean_terms["reconstruction"] + 0.1


def test_the_mean_colour_makes_the_model_blind_to_a_tint():
    config, items = load_config(TINY), stand_ins(3, 16, 16)
    tinted = [{"frames": item["frames"] + torch.tensor([0.5, 0.0, -0.2]).view(3, 1, 1)} for item in items]
    terms = []
    for data in (items, tinted):
        torch.manual_seed(0)
        terms.append(Keypoints(config, data)(everything(data)))
    torch.testing.assert_close(*terms)


def test_video_without_sites_is_ranked_on_reconstruction(grey_video):
    trainer = trained(grey_video)
    assert trainer.state.family.objective == ("reconstruction_mse", "min")
    assert list(trainer.score_weight_sets()["raw"]) == [
        "reconstruction_mse",
        "velocity_mse",
        "untrained_reconstruction_mse",
    ]
    assert list(render_figures(trainer.state.family, trainer.data["val"])) == ["reconstructions"]


def test_frames_of_another_shape_than_in_training_are_refused(trainer, grey_video):
    with pytest.raises(InputError, match=r"\(3, 32, 32\) as in training, found \(1, 27, 35\)"):
        score(trainer.state.family, Keypoints.load_data(load_config(TINY, [grey_video]))["val"])


def test_predict_writes_every_frame_in_the_files_order(grey_video, tmp_path):
    trainer = trained(grey_video)
    frames = torch.tensor(np.load(trainer.config.data.path)).float().view(100, 1, 27, 35)
    with fixed_draws(trainer.state.family) as rng:
        trainer.state.family.predict(trainer.data["predict"], rng, tmp_path)
        y, x = trainer.state.family.encoder(frames).view(20, 5, 4, 2).unbind(-1)
    with np.load(tmp_path / "keypoints.npz") as written:
        np.testing.assert_allclose(written["keypoints"], torch.stack([x, y], -1), atol=1e-6)


def test_embedded_sites_lie_on_the_blue_pusher(trainer):
    batch = everything(trainer.data["val"])
    y, x = ((batch["sites"][:, 0] + 1) / 2 * 31).round().long().T
    red, _, blue = batch["frames"][torch.arange(len(y)), 0, :, y, x].T
    assert (blue - red).min() > 0.4


@pytest.mark.parametrize(
    "override",
    [
        "model.keypoints=0",
        "model.heatmap_std=0",
        "model.encoder_widths=[]",
        "model.output_pixels=[1,8]",
        "model.decoder_widths=[4,4,4,4]",
        "data.val_fraction=0.99",
    ],
)
def test_impossible_settings_are_refused_by_name(override):
    with pytest.raises(InputError, match=override.partition("=")[0]):
        trained(override, steps=0)


@pytest.mark.slow
def test_the_shipped_config_tracks_both_objects():
    metrics = trained(steps=1800, name="keypoints").score_weight_sets()["ema_0.98"]
    for site in range(2):
        assert metrics[f"affine_error_site{site}"] < metrics[f"constant_error_site{site}"] / 20
