"""Each example sweeps, and its weights are those of the loop that one would write by hand."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader

from raytrain.model.inference import evaluate
from tests.support.driving import configured, finish, trained
from tests.support.running import command, rows, state_in

STEPS = 20


def start_of(examples, name, steps=STEPS):
    """The family before any step, each step's pieces, and the state dict that raytrain ends with."""
    config = configured(f"train.steps={steps}", config=examples / name / "config.yaml")
    start = trained(config)
    # Asking for a step's batch also seeds its dropout.
    batches = ([piece.batch for piece in start.setup.loader.micro_batches(step)] for step in range(steps))
    return copy.deepcopy(start.state.family), batches, trained(config, steps).state.family.state_dict()


def test_the_gpt_has_the_weights_of_a_plain_loop(examples):
    model, batches, ours = start_of(examples, "gpt")
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 2e-3, betas=(0.9, 0.95))
    schedule = LambdaLR(optimizer, lambda n: 0.55 + 0.45 * math.cos(math.pi * (n - 1) / 19) if n else 0.1)
    norms = []
    for pieces in batches:
        optimizer.zero_grad()
        for piece in pieces:
            (model(piece)["cross_entropy"] / 2).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        schedule.step()
    assert max(norms) > 1
    expected = model.state_dict()
    for name in (name for name in expected if name.endswith("qkv.bias")):
        # The keys' bias has no effect, so its gradient is rounding noise, which Adam enlarges.
        ours[name][64:128] = expected[name][64:128]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def test_the_gan_has_the_weights_of_a_plain_loop(examples):
    model, batches, ours = start_of(examples, "gan")
    generator, discriminator = model.generator, model.discriminator
    first, second = (
        torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.999)) for net in (discriminator, generator)
    )
    for ((real, noise),) in batches:
        fake = generator(noise)
        first.zero_grad()
        (F.softplus(discriminator(fake.detach())).mean() + F.softplus(-discriminator(real)).mean()).backward()
        first.step()
        second.zero_grad()
        F.softplus(-discriminator(fake)).mean().backward()
        second.step()
    torch.testing.assert_close(ours, model.state_dict())


@pytest.mark.slow
def test_the_fine_tune_has_the_weights_of_a_plain_loop(examples, hub):
    family, batches, ours = start_of(examples, "lora", steps=10)
    model = family.model.train()
    adapters = [p for name, p in model.named_parameters() if "lora_" in name]
    head = [p for name, p in model.named_parameters() if "lora_" not in name and p.requires_grad]
    optimizer = torch.optim.AdamW([{"params": adapters}, {"params": head, "lr": 2.5e-3}], 5e-4)
    schedule = LambdaLR(optimizer, lambda n: min(n, (10 - n) / 9))
    for (batch,) in batches:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    assert all(parameter.any() for parameter in adapters)
    torch.testing.assert_close(ours, family.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_streamed_classifier_has_the_weights_of_a_plain_loop(examples):
    config = configured("train.steps=60", config=examples / "stream/config.yaml")
    start, step = trained(config), 0
    model, shards = copy.deepcopy(start.state.family), start.data["train"]
    optimizer = torch.optim.Adadelta(model.parameters())
    schedule = StepLR(optimizer, 15, 0.7)
    for epoch in range(2):
        shards.set_epoch(epoch)
        for images, labels in list(DataLoader(shards, 32))[: 60 - step]:
            start.setup.loader.seed_globals(step)
            optimizer.zero_grad()
            F.cross_entropy(model.head(model.features(images)), labels).backward()
            optimizer.step()
            schedule.step()
            step += 1
    torch.testing.assert_close(trained(config, 60).state.family.state_dict(), model.state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_the_streamed_classifier_resumes_exactly(examples, workers):
    length = "train={steps: 60, eval_every_steps: 25}"
    config = configured(length, f"data.loader_workers={workers}", config=examples / "stream/config.yaml")
    resumed = finish(config, finish(config, finish(config, until=25).last.checkpoint, 50).last.checkpoint)
    assert resumed.history == finish(config).history[2:] and not resumed.last.warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gpt", ["train.steps=45", "--no-ray"]),
        ("gan", ["train.steps=180", "--no-ray"]),
        ("lora", ["train.max_batches_per_epoch=3", "--no-ray"]),
        pytest.param("stream", ["train.steps=180"], marks=pytest.mark.ray),
    ],
)
def test_an_example_sweeps_without_a_warning(examples, name, arguments, tmp_path, request):
    if name == "lora":
        request.getfixturevalue("hub")
    threads = {"OMP_NUM_THREADS": "1"}
    done = command(
        "tune", examples / name / "space.py", *arguments, "--trials", 4, "--out", tmp_path, env=threads
    )
    assert "Warning: " not in done.stderr and "Do not trust" not in done.stdout
    assert {row["status"] for row in rows(tmp_path, "trials")} <= {"completed", "stopped"}
    baseline = state_in(tmp_path).trials[0]
    assert baseline.objective < baseline.evaluations[0].objective
    assert evaluate(tmp_path / "best", [], "val")["objective"] == pytest.approx(
        state_in(tmp_path).winner().objective, rel=1e-4
    )


@pytest.mark.slow
def test_the_gpt_is_tuned_on_its_proxy(examples, tmp_path):
    arguments = ["train.steps=9", "--no-ray", "--trials", 6, "--out", tmp_path]
    command("tune", examples / "gpt/proxies.py", *arguments, env={"OMP_NUM_THREADS": "1"})
    assert {row["proxy"] for row in rows(tmp_path, "trials")} == {None, 0}
