import shutil

import numpy as np
import pytest
import torch
import xarray

from raytrain.data.datasets import Arrays
from raytrain.errors import InputError
from raytrain.families.flow import family as family_module
from raytrain.families.flow.family import Flow
from raytrain.families.flow.network import Generator
from raytrain.model.scoring import fixed_draws, score
from raytrain.training.loop import Trainer
from tests.support.running import load_config


def random_fields(count=3, rows=4, columns=4):
    rng = torch.Generator().manual_seed(count)
    return Arrays(
        **{
            f"{name}{level}": torch.randn(count, channels, rows << level, columns << level, generator=rng)
            for name, channels in (("sdf", 1), ("flow", 2))
            for level in range(3)
        }
    )


def test_published_parameter_count():
    settings = load_config("flow_published").model
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Generator(settings).parameters()) == 45_937_122


@pytest.mark.parametrize("padding", ["reflect", "replicate"])
@pytest.mark.parametrize("size", [(1, 1), (8, 8), (17, 11)])
def test_a_lone_item_of_any_size_trains_every_parameter(tiny, padding, size):
    data = random_fields(1, *size)
    flow = Flow(tiny(f"model.padding={padding}", "model.global_blocks=1", "model.enhancer_blocks=1"), data)
    sum(flow(data.tensors).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in flow.parameters())
    assert flow.velocity(data.tensors).shape == data.tensors["flow2"].shape


def test_terms_compare_scaled_fields_and_default_to_the_published_loss(tiny):
    data = random_fields()
    flow = Flow(tiny(), data)
    flow.generator.forward = lambda sdfs: [sdf.new_zeros(3, 2, *sdf.shape[2:]) for sdf in sdfs]
    terms = flow(data.tensors)
    for level, suffix in enumerate(["_level0", "_level1", ""]):
        raw = data.tensors[f"flow{level}"]
        std, mean = torch.std_mean(raw, (0, 2, 3), correction=0, keepdim=True)
        assert terms[f"l1{suffix}"] == pytest.approx(((raw - mean) / std).abs().mean().item(), rel=1e-5)
        assert terms[f"l2{suffix}"] == pytest.approx(1, rel=1e-5)
    assert Flow.default_loss_weights == dict.fromkeys(terms, 0) | {"l1": 1}


@pytest.mark.parametrize(("standardize", "is_bounded"), [("false", True), ("true", False)])
def test_only_min_max_outputs_are_bounded(tiny, standardize, is_bounded):
    sdfs = [random_fields().tensors[f"sdf{level}"] for level in range(3)]
    assert (Generator(tiny(f"model.standardize={standardize}").model)(sdfs)[2].abs().max() <= 1) == is_bounded


@pytest.mark.parametrize("items_per_batch", [1, 2, 5])
def test_metrics_are_masked_physical_errors_at_any_batch_size(tiny, monkeypatch, items_per_batch):
    monkeypatch.setattr(family_module, "_CELLS_PER_EVAL_BATCH", items_per_batch * 16 * 16)
    train, val = random_fields(), random_fields(5)
    flow = Flow(tiny(), train).eval()
    fluid = val.tensors["sdf2"] > 0
    reference = val.tensors["flow2"] * fluid
    error = flow.velocity(val.tensors) - reference
    assert not (error * ~fluid).any()
    expected = {
        "mae": error.abs().mean(),
        "relative_l2": error.norm() / reference.norm(),
        "mean_field_mae": (train.tensors["flow2"].mean(0) * fluid - reference).abs().mean(),
    }
    assert score(flow, val) == pytest.approx(
        {name: float(value) for name, value in expected.items()}, rel=1e-5
    )


def test_batches_stay_raw(tiny):
    data = random_fields()
    flow = Flow(tiny(), data)
    flow(data.tensors), flow.velocity(data.tensors)
    torch.testing.assert_close(data.tensors, random_fields().tensors, rtol=0, atol=0)


def test_fields_of_another_size_are_refused(tiny):
    with pytest.raises(InputError, match=r"trained on \(16, 16\) cells at level 2, but got \(20, 16\)"):
        score(Flow(tiny(), random_fields()), random_fields(rows=5))


@pytest.mark.parametrize("tested", [["test/test000000_Lv2.h5"], []])
def test_predict_writes_netcdf_in_physical_units(tiny, folder, tmp_path, tested):
    if not tested:
        shutil.rmtree(folder / "test")
    config, out = tiny(f"data.path={folder}"), tmp_path / "out"
    data = Flow.load_data(config)
    flow = Flow(config, data["train"]).eval()
    flow.predict(data["predict"], torch.Generator(), out)
    names = sorted(path.relative_to(out).as_posix() for path in out.glob("*/*"))
    assert names == [*tested, "val/val000000_Lv2.h5", "val/val000001_Lv2.h5"]

    saved, batch = xarray.load_dataset(out / names[-1], engine="h5netcdf"), data["val"].tensors
    assert list(saved.data_vars) == ["SDF", "u", "v", "u_hat", "v_hat"]
    assert saved.u_hat.dims == ("y", "x") and saved.x.values.tolist() == list(range(20))
    expected = torch.cat([batch["sdf2"], batch["flow2"], flow.velocity(batch)], 1)[1]
    np.testing.assert_allclose(saved.to_dataarray(), expected, rtol=1e-4)
    assert saved.u_hat[0, 0] == 0


def test_a_lone_simulation_gets_its_figures(tiny):
    data = random_fields(1)
    with fixed_draws(flow := Flow(tiny(), data)) as rng:
        assert flow.figures(data, rng).keys() == {"u", "v"}


def test_no_held_out_obstacle_is_trained_on_even_mirrored(tiny):
    data = Flow.load_data(tiny())
    outlines = [
        sdf.numpy().tobytes() for name in ("train", "val", "test") for sdf in data[name].tensors["sdf2"]
    ]
    assert len(set(outlines)) == len(outlines) == 720


@pytest.mark.slow
def test_a_short_run_of_the_shipped_config_halves_the_error_of_the_mean_field():
    config = load_config("flow", ["train.steps=280"])
    trainer = Trainer(config, Flow.load_data(config))
    for _ in range(280):
        trainer.step()
    metrics = trainer.score_weight_sets()["ema_0.95"]
    assert metrics["mae"] < metrics["mean_field_mae"] / 2
