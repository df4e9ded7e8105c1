import json
import math
from pathlib import Path

import pytest
import torch

from raytrain.families.policy.network import Sinusoids
from raytrain.families.policy.process import Process

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def golden(entry, name):
    expected = torch.tensor(entry["expected"][name], dtype=torch.float64)
    return pytest.approx(expected.numpy(), rel=entry["rtol"], abs=entry["atol"])


def test_cosine_betas():
    entry = GOLDEN["cosine_betas"]
    assert Process(entry["inputs"]["steps"]).betas == golden(entry, "betas")


def test_reverse_step():
    entry = GOLDEN["policy_reverse_step"]
    given = entry["inputs"]
    process = Process(given["steps"])
    rows = zip(torch.tensor(given["x_t"]), given["t"], torch.tensor(given["eps_hat"]), strict=True)
    steps = [process.posterior(x, t, process.clean_estimate(x, t, noise)) for x, t, noise in rows]
    assert torch.stack([mean for mean, _ in steps]).numpy() == golden(entry, "mean")
    assert [math.log(max(variance, 1e-20)) for _, variance in steps] == golden(entry, "log_var")


def test_the_true_noise_gives_the_chunk_back():
    process, chunk, noise = Process(20), torch.tensor([[[0.3, -0.8]]]), torch.tensor([[[1.5, 0.2]]])
    for t in range(20):
        noisy = process.add_noise(chunk, torch.tensor([t]), noise)
        torch.testing.assert_close(process.clean_estimate(noisy, t, noise), chunk, atol=1e-4, rtol=0)


@pytest.mark.parametrize("predicts_noise", [True, False])
@pytest.mark.parametrize("sampler", ["ancestral", "ddim"])
def test_an_exact_denoiser_samples_its_gaussian(sampler, predicts_noise):
    mean, std, rng = 0.2, 0.2, torch.Generator().manual_seed(0)
    process = Process(400, predicts_noise)

    def exact(x, t):
        signal = process.abar[t]
        score = (x - signal**0.5 * mean) / (signal * std**2 + 1 - signal)
        return score * (1 - signal) ** 0.5 if predicts_noise else mean + score * signal**0.5 * std**2

    noise = torch.randn(4000, 1, 1, generator=rng)
    samples = (
        process.ancestral(exact, noise, rng) if sampler == "ancestral" else process.ddim(exact, noise, 400)
    )
    assert (samples.mean(), samples.std()) == pytest.approx((mean, std), abs=0.01)


def test_ddim_visits_multiples_of_the_stride_and_stays_in_range():
    times = []
    chunk = Process(20).ddim(lambda x, t: times.append(t) or -100 * x, torch.tensor([[[2.0, -2.0]]]), 5)
    assert times == [16, 12, 8, 4, 0]
    assert chunk.flatten().tolist() == [1, -1]


def test_time_features_are_sines_then_cosines():
    angles = [3 * 10000 ** (-j / 2) for j in range(3)]
    expected = [*map(math.sin, angles), *map(math.cos, angles)]
    assert Sinusoids(6)(torch.tensor([3]))[0].tolist() == pytest.approx(expected, abs=1e-6)
