"""Objectives must rank a blurred, a collapsed and an untrained model below a good one."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from raytrain.driver.space_files import read_sweep
from raytrain.families.keypoints.metrics import tracking_metrics
from raytrain.families.pdmp import diffusion, metrics, samplers
from raytrain.families.pdmp.family import Pdmp
from raytrain.model.build import build_family
from raytrain.model.config import config_from
from raytrain.model.lookup import BUILT_IN
from raytrain.search.dimensions import options_of
from raytrain.toolkit import take
from raytrain.train import main
from tests.support.driving import trained
from tests.support.running import ROOT, load_config, state_in, trainable_of


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_cross_entropy_sees_what_is_wrong_with_the_airports(split):
    splits = Pdmp.load_data(load_config("pdmp"))
    good, real = (take(splits[n], torch.arange(len(splits[n])))["point"].numpy() for n in ("train", split))
    good, real = ((points - good.mean(0)) / good.std(0) for points in (good, real))
    score, rng = metrics.cross_entropy(good, real), np.random.default_rng(0)
    for _ in range(5):
        noise = rng.standard_normal(good.shape)
        blurred, collapsed, half = good + 0.1 * noise, good[0] + 0.01 * noise, np.abs(good)
        assert all(
            metrics.cross_entropy(poor, real) > score + 0.01 for poor in (blurred, collapsed, half, noise)
        )


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_the_distances_have_their_known_values_for_normal_points(dim):
    generated, real = np.random.default_rng(0).standard_normal((2, 4000, dim))
    assert metrics.cross_entropy(generated, real) == pytest.approx(
        dim / 2 * math.log(2 * math.pi * math.e), abs=0.08
    )
    # Along any direction, the quantiles of N(0, 4) and N(0, 1) differ by |z|.
    assert metrics.sliced_wasserstein(2 * generated, real) == pytest.approx((2 / math.pi) ** 0.5, rel=0.05)
    assert min(metrics.precision_and_recall(generated, real)) > 0.95
    precision, recall = metrics.precision_and_recall(generated[generated[:, 0] > 0], real)
    assert precision > 0.95 and 0.45 < recall < 0.7


def test_the_diffusion_baseline_samples_a_normal_law_from_its_true_noise():
    def true_noise(x, t):
        signal, noise = diffusion.scales(t, 4.0)
        return noise * (x - 2 * signal) / (0.25 * signal**2 + noise**2)

    rng = torch.Generator().manual_seed(0)
    start, times = torch.randn(4000, 1, generator=rng), samplers.time_grid(4.0, 200)
    points = diffusion.sample(start, times, rng, true_noise, torch.tensor(6.0), samplers.untraced)
    assert (points.mean(), points.std()) == pytest.approx((2, 0.5), abs=0.03)


@pytest.mark.parametrize("process", ["zigzag", "diffusion"])
def test_a_process_learns_and_is_animated(tmp_path, process):
    overrides = (
        f"model={{process: {process}, eval_samples: 500, sampler: {{steps: 12}}}}",
        "train={steps: 300, eval_every_steps: 300}",
    )
    trainer = trained(load_config(ROOT / "tests/families/pdmp/tiny.yaml", overrides))
    untrained = trainer.state.family.evaluate(trainer.data["val"], torch.Generator().manual_seed(0))
    for _ in range(300):
        trainer.step()
    learned = min(scores["cross_entropy"] for scores in trainer.score_weight_sets().values())
    assert learned < untrained["cross_entropy"] - 0.05
    trainer.state.family.predict(None, torch.Generator().manual_seed(0), tmp_path)
    with Image.open(tmp_path / "process.gif") as animation:
        assert animation.n_frames == 13


def test_the_translate_error_sees_what_the_affine_one_hides():
    rng = torch.Generator().manual_seed(0)
    sites = torch.rand(200, 1, 2, generator=rng) - 0.5
    good = sites + 0.1 + 0.02 * torch.randn(sites.shape, generator=rng)
    # A broad heat map pulls its keypoint to the middle, and an untrained one hardly moves it.
    blurred, untrained, collapsed = (tracking_metrics(share * good, sites) for share in (0.5, 0.01, 0))
    best = tracking_metrics(good, sites)
    assert untrained["affine_error"] == pytest.approx(best["affine_error"], rel=1e-3)
    assert all(
        poor["translate_error"] > 20 * best["translate_error"] for poor in (blurred, untrained, collapsed)
    )


@pytest.mark.parametrize("family", BUILT_IN)
def test_a_published_space_has_a_proxy_that_trains_for_a_fraction_of_the_work(family):
    small = {"data.as_complex": False, "data.max_side_pixels": 16} if family == "diffusion" else {}
    trainable = trainable_of(f"{family}_published", small | {"train.batch_size": 2})
    (proxy,) = read_sweep(f"{family}_published", None).proxies
    trainer = trained(config_from(trainable.shrunk({}, proxy)), steps=2)
    assert trainer.state.counters.updates == 2
    ((batch, _),) = trainer.setup.loader.micro_batches(0)
    operations = []
    for model in (trainer.state.family, build_family(config_from(trainable.baseline), trainer.data["train"])):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model(batch)
        operations.append(counter.get_total_flops())
    assert 0 < operations[0] < operations[1] / 7
    assert trainer.schedule.total_steps <= trainable.preflight().total_steps


@pytest.mark.parametrize("family", BUILT_IN)
def test_a_published_space_includes_the_published_values(family):
    config, space = load_config(f"{family}_published"), read_sweep(f"{family}_published", None).space
    assert space["optim.lr"].lower < config.optim.lr < space["optim.lr"].upper
    assert set(config.ema.decays) <= set(options_of(space["ema.decay"]))
    for key in (key for key in space if key.startswith("loss_weights")):
        off, swept = space[key].categories
        assert (
            weight := config.loss_weights.get(key.partition(".")[2], 0)
        ) == off or swept.lower < weight < swept.upper


@pytest.mark.in_process
@pytest.mark.in_process
def test_a_run_that_began_before_a_shipped_config_gained_a_key_goes_on_without_it(tmp_path):
    common = [
        "policy_published",
        "model={width: 8, rollout: {episodes: 0}}",
        "data.max_trajectories=10",
        "--no-ray",
        "--out",
        str(tmp_path),
    ]
    assert main([*common, "train={steps: 2, eval_every_steps: 2}", "ema.start_epoch=null"]) == 0
    stored = json.loads((tmp_path / "sweep.json").read_text())
    del stored["spec"]["config"]["ema"]["start_epoch"], stored["spec"]["config"]["data"]["normalize"]
    # The migration of a sweep in format 1 writes this.
    stored["spec"]["old_defaults"] = {"ema.start_epoch": None}
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    for steps in (4, 6):
        assert main([*common, f"train={{steps: {steps}, eval_every_steps: 2}}"]) == 0
    state = state_in(tmp_path)
    assert (state.trials[0].step, state.spec.config["ema"].get("start_epoch")) == (6, None)
