"""Snapshots, and averages that are rebuilt from them."""

import json

import numpy as np
import pytest
import torch
from ray import tune

import raytrain
from raytrain import Sweep, convert
from raytrain.config.schema import EmaConfig
from raytrain.model.inference import evaluate
from raytrain.state.trial import SnapshotRef
from raytrain.training.posthoc import Profiles, fit, gamma_of, width_of
from raytrain.training.snapshots import History
from tests.support.driving import configured, trained
from tests.support.running import TOY, rows, state_in, timeless, train_here

pytestmark = pytest.mark.in_process

STEPS, POWERS = 2048, ["sigma_rel=0.05", "sigma_rel=0.1"]


def run(*arguments):
    return convert.main(list(map(str, arguments)))


def flat(folder):
    return torch.nn.utils.parameters_to_vector(raytrain.load(folder).parameters())


def test_the_reference_values():
    assert [gamma_of(s) for s in (0.05, 0.1, 0.15)] == pytest.approx([16.9721986, 6.93720394, 3.55786877])
    profiles = Profiles(EmaConfig(), 100)
    found = fit(profiles.of("sigma_rel=0.075", 100), (profiles.of(n, t) for t in (50, 100) for n in POWERS))
    assert found.coefficients == pytest.approx([0.00013677, -0.00242506, 0.34365067, 0.65863762], abs=1e-8)
    assert width_of(Profiles(EmaConfig(), 5000).of("sigma_rel=0.15", 5000)) == pytest.approx(0.15, rel=1e-3)


@pytest.mark.parametrize("ema", ["{}", "{warmup: false}", "{every_steps: 3, start_step: 7}"])
def test_a_profile_gives_the_average_that_the_loop_tracks(ema):
    trainer = trained(configured("ema.decay=0.8", f"ema={ema}"))
    name, weights = next(iter(trainer.state.params.averaged_values().items()))
    path = [weights.clone()]
    for _ in range(30):
        trainer.step()
        path.append(weights.clone())
    shares = torch.from_numpy(Profiles(trainer.config.ema, 30).of("ema_0.8", 30)).float()
    torch.testing.assert_close(shares @ torch.stack(path), trainer.state.ema.by_decay[0.8][name])


@pytest.fixture(scope="module")
def path():
    """The weights of a small MLP after each of its updates."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.SiLU(), torch.nn.Linear(16, 1))
    optimizer, found = torch.optim.Adam(net.parameters(), 3e-3), []
    for _ in range(STEPS + 1):
        found.append(torch.nn.utils.parameters_to_vector(net.parameters()).detach())
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        (net(x)[:, 0] - (x[:, 0] * x[:, 1]).sin() - x[:, 2].abs()).square().mean().backward()
        optimizer.step()
    return torch.stack(found).double()


def tracked(path, name):
    value, averages = float(name.partition("=" if "=" in name else "_")[2]), [path[0]]
    gamma = gamma_of(value) if "=" in name else None
    for t in range(1, len(path)):
        averages.append(path[t].lerp(averages[-1], value if gamma is None else (1 - 1 / t) ** (gamma + 1)))
    return averages


@pytest.fixture(scope="module")
def sets(path):
    return {"raw": path, **{each: tracked(path, each) for each in POWERS}}


# The distance from the tracked average, as a share of that one's from the raw weights, in a reference run.
@pytest.mark.parametrize(
    ("name", "errors"),
    [
        ("sigma_rel=0.075", [0.023, 0.0031, 0.0005]),
        ("sigma_rel=0.15", [0.047, 0.0084, 0.0011]),
        ("ema_0.99", [0.042, 0.0089, 0.0021]),
        ("ema_0.98", [0.64, 0.17, 0.052]),
    ],
)
def test_rebuilt_averages_agree_with_tracked_ones(path, sets, name, errors):
    wanted, residuals = tracked(path, name)[-1], []
    for count, reference in zip((4, 8, 16), errors, strict=True):
        kept = [SnapshotRef(step, step, 0) for step in range(STEPS // count, STEPS + 1, STEPS // count)]
        history = History(
            configured(),
            EmaConfig(warmup=False),
            kept,
            lambda k: {n: {"w": s[k.step].float()} for n, s in sets.items()},
        )
        average = history.average(name)
        # The model and the seed are others, so only the size carries over.
        assert (average.tensors["w"] - wanted).norm() / (path[-1] - wanted).norm() < 1.5 * reference
        residuals.append(average.residual)
    assert residuals == sorted(residuals, reverse=True)


@pytest.fixture(scope="module")
def kept_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("kept") / "run"
    train_here(out, "train={steps: 200, keep_every_steps: 16}", "ema={decay: [0.8, 0.95], warmup: false}")
    return out


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("short") / "run"
    train_here(out, "train={steps: 48, eval_every_steps: 48}", "ema={decay: [0.8, 0.95], warmup: false}")
    return out


@pytest.mark.parametrize("weights", ["raw", "0.8", "EMA_0.95"])
def test_any_tracked_weights_of_a_kept_step_are_those_of_a_run_that_ends_there(
    kept_run, short_run, tmp_path, weights
):
    assert run(kept_run, "--weights", weights, "--step", 48, "--out", tmp_path / "kept") == 0
    assert run(short_run, "--weights", weights, "--out", tmp_path / "last") == 0
    assert flat(tmp_path / "kept").equal(flat(tmp_path / "last"))
    name = weights.lower() if weights != "0.8" else "ema_0.8"
    (row,) = (r for r in rows(short_run, "history") if (r["step"], r["weights"]) == (48, name))
    summary = json.loads((tmp_path / "kept/summary.json").read_text())
    assert (summary["objective"], summary["step"], summary["post_hoc"]) == (row["objective"], 48, None)
    assert evaluate(tmp_path / "kept", [], "val")["objective"] == row["objective"]


def test_another_decay_is_rebuilt_scored_and_given_with_its_residual(kept_run, tmp_path, capsys):
    train_here(
        tmp_path / "direct", "train={steps: 200, eval_every_steps: 200}", "ema={decay: 0.97, warmup: false}"
    )
    for name, source, weights in [
        ("a", kept_run, "0.97"),
        ("b", tmp_path / "direct", "0.97"),
        ("c", kept_run, "raw"),
    ]:
        assert run(source, "--weights", weights, "--out", tmp_path / name) == 0
    rebuilt, direct, raw = (flat(tmp_path / name) for name in "abc")
    assert (rebuilt - direct).norm() < 0.02 * (raw - direct).norm()
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert 0 < summary["post_hoc"]["residual"] < 0.05 and summary["ema_decay"] == 0.97
    assert summary["objective"] == evaluate(tmp_path / "a", [], "val")["objective"]
    assert "ema_0.97 at step 200, rebuilt with a residual of" in capsys.readouterr().out
    assert run(tmp_path / "direct", "--weights", "0.9", "--out", tmp_path / "d") == 0
    assert "only resemble ema_0.9" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--weights", "raw", "--step", "17"],
            "no weights of step 17, only of 16, 32, 48, ..., 176, 192, 200",
        ),
        (["--weights", "ema"], "must be raw, a decay such as 0.99"),
        (["--weights", "sigma_rel=0.3"], "below 0.2887"),
        (["--weights", "1"], "below 1"),
        (["--weights", "0.9", "ema.warmup=true"], "ema.warmup is part of how these weights were trained"),
        ([], "name the run's weights with --weights"),
    ],
)
def test_weights_that_cannot_be_had_are_refused(kept_run, tmp_path, capsys, flags, message):
    assert run(kept_run, *flags, "--out", tmp_path / "out") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_epochs_can_be_kept_and_can_start_the_average(tmp_path):
    train_here(tmp_path / "a", "train={epochs: 4, keep_every_epochs: 1}", "ema.start_epoch=3")
    steps = [kept.step for kept in state_in(tmp_path / "a").trials[0].snapshots]
    train_here(tmp_path / "b", "train.epochs=4", f"ema.start_step={steps[1]}")
    assert len(steps) == 4 and rows(tmp_path / "a", "history") == rows(tmp_path / "b", "history")
    assert run(tmp_path / "a", "--weights", "raw", "--epoch", 2, "--out", tmp_path / "model") == 0
    assert json.loads((tmp_path / "model/summary.json").read_text())["step"] == steps[1]
    # No average has begun by then.
    assert run(tmp_path / "a", "--weights", "sigma_rel=0.1", "--epoch", 2, "--out", tmp_path / "none") == 2


def test_snapshots_from_before_a_reset_are_left_out_of_the_fit():
    def read(kept):
        return {
            "raw": {"w": torch.tensor(1.0 if kept.resets else np.nan)},
            "ema_0.9": {"w": torch.tensor(2.0)},
        }

    history = History(
        configured(),
        EmaConfig(),
        [SnapshotRef(10, 10, 0), SnapshotRef(20, 12, 1), SnapshotRef(30, 22, 1)],
        read,
    )
    assert history.average("ema_0.5").tensors["w"].isfinite()


def test_a_sweep_refines_its_winner_and_keeps_only_the_snapshots_that_may_win(tmp_path, capsys):
    sweep = Sweep(TOY, {"optim.lr": tune.loguniform(0.03, 0.1)}, trials=5, scheduler="fifo")
    overrides = ["train={steps: 120, eval_every_steps: 120, batch_size: 2}", "ema.decay=[0.5,0.7]"]
    with pytest.raises(ValueError, match="--refine-ema needs"):
        sweep.run(*overrides, out=tmp_path / "out", no_ray=True, refine_ema=True)
    sweep.run(*overrides, out=tmp_path / "plain", no_ray=True)
    best = sweep.run(
        *overrides, "train.keep_every_steps=5", out=tmp_path / "out", no_ray=True, refine_ema=True
    )
    assert timeless(rows(tmp_path / "out", "trials")) == timeless(rows(tmp_path / "plain", "trials"))
    assert len(list((tmp_path / "out/weights").glob("*-all-*"))) == 4 * 24
    refined = json.loads((tmp_path / "out/refined/summary.json").read_text())
    assert refined["objective"] < best["objective"] and refined["post_hoc"]["residual"] > 0
    assert evaluate(tmp_path / "out/refined", [], "val")["objective"] == refined["objective"]
    assert f"is {refined['post_hoc']['weights']}, with mse" in capsys.readouterr().out
    assert "Post-hoc EMA" in (tmp_path / "out/report.html").read_text()


def test_a_plain_state_dict_of_ones_own_family_goes_out_and_in(kept_run, tmp_path, capsys):
    assert run(kept_run / "best", "--out", tmp_path / "out") == 0
    flags = ["--config", TOY, "--weights", "raw", "--out"]
    assert run(tmp_path / "out/state_dict.pt", *flags, tmp_path / "model") == 0
    assert evaluate(tmp_path / "model", [], "val") == evaluate(kept_run / "best", [], "val")
    torch.save(dict(list(torch.load(tmp_path / "out/state_dict.pt").items())[1:]), tmp_path / "part.pt")
    assert run(tmp_path / "part.pt", *flags, tmp_path / "other") == 2
    assert "lacks 1 of the model's parameters" in capsys.readouterr().err
    assert run(tmp_path / "out/state_dict.pt", *flags, tmp_path / "model") == 2
    assert "is not an empty folder" in capsys.readouterr().err
