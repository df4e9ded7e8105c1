"""A GPU sums in another order than the CPU, so these compare closely rather than exactly."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset

from raytrain import Family
from raytrain.config.schema import ScalingConfig
from raytrain.config.typed import plain
from raytrain.messages import StartRequest, TestRequest
from raytrain.model.devices import available_device
from raytrain.model.terms import passes_of
from raytrain.training.checksums import checksums
from raytrain.training.distributed import Replicas
from tests.support.driving import configured, finish, on_ranks, runner_on, trained
from tests.support.gpus import GPU, needs_cuda, needs_simulation
from tests.support.habits import Lazy, MixedShapes, Ragged, Tangled
from tests.support.toy import Toy

# Adam would blow up the rounding noise of a gradient that is truly 0, as before BatchNorm.
SGD = "optim={name: sgd, lr: 0.05, clip_norm: 1}"


def assert_close(state, expected):
    # cuDNN's recurrent layers may multiply in TF32, which has 10 bits.
    torch.testing.assert_close(state, expected, rtol=5e-3, atol=2e-3)


class ConstantTerm(Toy):
    def forward(self, batch):
        return super().forward(batch) | {"unused": torch.tensor(0.0)}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        (Toy, ["optim={weight_decay: 0.1, clip_norm: 1}"]),
        (Toy, [SGD, "model.batch_norm=true", "ema.on_cpu=true"]),
        (Toy, [SGD, "model={batch_norm: true, nan_loss_at: [6]}"]),
        (Toy, [SGD, "model.nan_gradient_at=[6]", "nan.policy=reinit"]),
        (Tangled, [SGD, "train.micro_batches=2"]),
        pytest.param(Lazy, [SGD, "data.loader_workers=2"], marks=needs_cuda),
        (ConstantTerm, [SGD]),
        (MixedShapes, [SGD]),
        (Ragged, [SGD]),
    ],
)
def test_a_gpu_trains_as_the_cpu_does(family, overrides):
    config = configured(*overrides, family=family)
    on_gpu, on_cpu = finish(config, ranks=GPU), finish(config)
    assert_close(on_gpu.state, on_cpu.state)
    assert on_gpu.last.reset_steps == on_cpu.last.reset_steps
    assert on_gpu.evaluations[-1].objective == pytest.approx(on_cpu.evaluations[-1].objective, rel=0.02)


@pytest.mark.parametrize(
    "setting",
    ["train.precision=bf16", "train.precision=fp16", pytest.param("train.compile=true", marks=needs_cuda)],
)
def test_half_precision_and_compiling_learn_as_well(setting):
    run, exact = (finish(configured(SGD, "train.steps=200", *extra), ranks=GPU) for extra in ([setting], []))
    assert run.last.reset_steps == []
    assert run.evaluations[-1].objective == pytest.approx(exact.evaluations[-1].objective, rel=0.1)


def test_a_resume_repeats_the_gpus_dropout():
    config = configured(SGD, "model.dropout=0.3", "train.checkpoint_every_steps=5")
    checkpoint = finish(config, until=10, ranks=GPU).last.checkpoint
    torch.testing.assert_close(finish(config, checkpoint, ranks=GPU).state, finish(config, ranks=GPU).state)


def test_checkpoints_and_weights_move_between_gpu_and_cpu():
    config = configured()
    on_gpu = finish(config, finish(config, until=12).last.checkpoint, until=24, ranks=GPU).last
    assert_close(finish(config, on_gpu.checkpoint).state, finish(config).state)
    request = TestRequest("t", plain(config), on_gpu.weights)
    assert runner_on(GPU).run(request).test == pytest.approx(runner_on().run(request).test, rel=1e-3)


def test_tf32_holds_in_both_passes_of_a_step_and_nowhere_else():
    trainer, seen = trained(configured("train.precision=tf32"), ranks=GPU), []
    head = trainer.state.family.head
    for register in (head.register_forward_hook, head.register_full_backward_hook):
        register(lambda *_: seen.append(torch.get_float32_matmul_precision()))
    trainer.step()
    assert [*seen, torch.get_float32_matmul_precision()] == ["high", "high", "highest"]


def test_averages_stay_off_the_gpu_on_request():
    for on_cpu, device in [("true", "cpu"), ("false", GPU.device.type)]:
        trainer = trained(configured(f"ema.on_cpu={on_cpu}"), steps=2, ranks=GPU)
        assert {tensor.device.type for tensor in trainer.state.ema.state().values()} == {device}


@needs_cuda
def test_peak_memory_is_the_gpus_and_a_release_frees_it():
    runner = runner_on(GPU)
    runner.release()
    result = runner.run(StartRequest("t", math.inf, config=plain(configured("model.ballast_mb=64"))))
    assert result.peak_memory_bytes == torch.cuda.max_memory_allocated() >= 64 * 2**20
    held = torch.cuda.memory_allocated()
    runner.release()
    assert held - torch.cuda.memory_allocated() >= 64 * 2**20


def test_a_gpu_is_used_unless_the_config_asks_for_none():
    assert available_device(configured().scaling) == GPU.device
    assert available_device(configured("scaling.gpus_per_worker=0").scaling).type == "cpu"


@needs_cuda
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("scaling", ["compression: null", "compression: fp16", "reduction: adasum"])
def test_two_ranks_on_gpus_train_as_two_on_the_cpu(backend, scaling):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    trouble = "model={batch_norm: true, trouble_rank: 1, nan_loss_at: [6]}"
    config = configured(SGD, trouble, f"scaling={{{scaling}}}", "ema.on_cpu=true", "train.drop_last=true")
    devices = ["cuda:0", "cuda:1" if backend == "nccl" else "cuda:0"]
    first, second = on_ranks(2, finish, config, backend=backend, devices=devices)
    torch.testing.assert_close(second.state, first.state, rtol=0, atol=0)
    assert_close(first.state, on_ranks(2, finish, config)[0].state)


def test_tf32_holds_beside_torchs_newer_setting(request):
    matmul = torch.backends.cuda.matmul
    trainer, seen = trained(configured("train.precision=tf32"), ranks=GPU), []
    trainer.state.family.head.register_forward_hook(lambda *_: seen.append(matmul.fp32_precision))
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    trainer.step()
    assert [*seen, matmul.fp32_precision] == ["tf32", "tf32"]


class OnTheGpu(IterableDataset):
    def __iter__(self):
        x = torch.randn(64, 3, generator=torch.Generator().manual_seed(0)).to(GPU.device)
        return zip(x, x[:, :1], strict=True)


class Streamed(Toy):
    draw = Family.draw

    @staticmethod
    def load_data(config):
        return Toy.load_data(config) | {"train": OnTheGpu()}


def test_a_stream_may_give_tensors_of_the_gpu():
    assert finish(configured(family=Streamed), ranks=GPU).last.step == 36


class Rounding(Toy):
    """Its term moves with the size of the batch, as much as TF32 moves that of a convolution."""

    def forward(self, batch):
        return {"mse": super().forward(batch)["mse"] * (1 + 3e-4 * len(batch[0]))}


def test_rounding_does_not_make_an_evaluation_take_larger_batches_than_training():
    trainer = trained(configured("train.batch_size=4", family=Rounding), ranks=GPU)
    trainer.score_weight_sets()
    assert passes_of(trainer.state.family).can_divide


class Frozen(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.backbone = nn.Linear(3, 2**19, bias=False).requires_grad_(False)

    def train(self, mode=True):
        """Since a layer may merge weights here, an evaluation keeps copies of them."""
        return super().train(mode)


@needs_simulation
@pytest.mark.parametrize("policy", ["rollback", "reinit", "skip"])
def test_frozen_weights_stay_on_the_gpu_after_the_first_checkpoint(policy):
    from tests.support.simulated_gpu.card import COUNTS

    downloaded = []
    for until in (4, 36):
        COUNTS.clear()
        finish(configured(f"nan.policy={policy}", family=Frozen), until=until, ranks=GPU)
        downloaded.append(COUNTS["downloaded bytes"])
    # The toy's own state has under 3 kB, and the backbone 6 MB.
    assert downloaded[1] - downloaded[0] < 8 * 3000


def test_a_checksum_is_the_same_on_the_gpu():
    tensors = {str(size): torch.randn(size).half()[1:] for size in (1, 2, 5, 2**20 + 3)}
    assert checksums({name: tensor.to(GPU.device) for name, tensor in tensors.items()}) == checksums(tensors)


@needs_cuda
def test_sparse_gradients_are_exchanged_beside_nccl(tmp_path):
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        table = nn.Embedding(5, 3, sparse=True).to(GPU.device)
        Replicas(table, ScalingConfig()).module(torch.tensor([1, 1], device=GPU.device)).sum().backward()
        assert table.weight.grad.to_dense().sum(1).tolist() == [0, 6, 0, 0, 0]
    finally:
        dist.destroy_process_group()
