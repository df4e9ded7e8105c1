"""Carries out the requests of one stretch of a family's trial."""

import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial

import torch

from raytrain.config.schema import Config, EvaluationGrid
from raytrain.config.trees import Tree
from raytrain.errors import Failure, require
from raytrain.messages import (
    CheckRequest,
    PauseCheckRequest,
    RefineRequest,
    StartRequest,
    StopRequest,
    TestRequest,
    TrainRequest,
    WorkerRequest,
    WorkerResult,
)
from raytrain.model.build import build_family, load_weights
from raytrain.model.config import config_at
from raytrain.model.devices import is_broken
from raytrain.model.family import Family
from raytrain.model.input_spec import infer_input_spec
from raytrain.model.members import set_step
from raytrain.model.scoring import add_figures, score
from raytrain.model.splits import DatasetCache, Splits
from raytrain.model.user_code import UserCode
from raytrain.output import logger
from raytrain.state.trial import finite_or_none
from raytrain.trainables.family.measure import best_pack_size
from raytrain.trainables.family.pause_check import train_for_pause_check
from raytrain.trainables.family.process import TrialProcess
from raytrain.trainables.family.refining import refine
from raytrain.trainables.protocol import PackFailure, Worker
from raytrain.training.capture.captured_step import CaptureFailed, warn_of_eager
from raytrain.training.capture.choice import choose_step, wants_capture
from raytrain.training.capture.own_stream import OwnStream
from raytrain.training.capture.sizing import leaves_room
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.distributed import DistributedContext
from raytrain.training.loop import Trainer
from raytrain.training.meter import Meter, free_memory, peak_memory_bytes
from raytrain.training.nan_policy import Diverged

_IO_PAUSE_SECONDS = 1.0


class FamilyRunner:
    """The first rank's result is the trial's. Any other rank answers only if it fails."""

    def __init__(
        self,
        worker: Worker,
        code: UserCode | None = None,
        process: TrialProcess | None = None,
        grid: EvaluationGrid | None = None,
    ) -> None:
        self._distributed = DistributedContext(worker.rank, worker.size, torch.device(worker.device))
        self._files, self._code, self._grid = worker.files, code or UserCode(), grid
        self._process, self._meter = process or TrialProcess(), Meter()
        self._stream: OwnStream | None = None
        # With several workers, the first rank passes each request on to the others.
        self._is_relayed = False

    @property
    def trainer(self) -> Trainer | None:
        return self._process.trainers.get(id(self))

    @property
    def data(self) -> DatasetCache:
        return self._process.data

    def config_of(self, values: Tree) -> Config:
        return self._process.config_of(values, self._code, self._files)

    def work(self, request: WorkerRequest, result: WorkerResult) -> Iterator[None]:
        if isinstance(request, StartRequest) and self._needs_stream(request):
            self._stream = OwnStream(self._distributed.device)
        turns = self._answer(request, result)
        while self._take_turn(turns):
            yield

    def release(self) -> None:
        self._process.trainers.pop(id(self), None)
        if self._stream:
            self._stream.drop_graphs()
        # The other trials of a pack may need the memory. A GPU that is in error can give nothing back.
        with suppress(RuntimeError):
            if self._process.trial_count > 1:
                free_memory(self._distributed.device)

    def _needs_stream(self, request: StartRequest) -> bool:
        is_lone_gpu = self._distributed.device.type != "cpu" and self._distributed.size == 1
        return is_lone_gpu and wants_capture(request.config["train"].get("capture", "auto"))

    def _take_turn(self, turns: Iterator[None]) -> bool:
        """Runs the trial until it yields. Returns False once the request is done."""
        with self._stream.current() if self._stream else nullcontext():
            return next(turns, False) is None

    def _answer(self, request: WorkerRequest, result: WorkerResult) -> Iterator[None]:
        try:
            if self._is_relayed:
                self._distributed.broadcast(request)
            yield from self._carry_out(request, result)
            while self._is_relayed and self._distributed.rank:
                yield from self._carry_out(self._distributed.broadcast(None), WorkerResult())
        except PackFailure:
            raise
        except CaptureFailed as error:
            self._restart_eagerly(str(error), result)
        except Diverged as error:
            result.divergence = str(error)
        except (Exception, SystemExit) as error:
            self._fail(error, result)
        if (failure := result.failure or result.figures_failure) and is_broken(self._distributed.device):
            if self._process.trial_count > 1:
                raise PackFailure(f"its GPU is in error ({failure.message:.200})")
            result.failure = failure
        else:
            self._process.require_independence()
        self._describe(result)

    def _fail(self, error: BaseException, result: WorkerResult) -> None:
        result.fail(failure := Failure.of(error), error)
        is_alone = self._process.trial_count == 1
        if failure.is_out_of_memory and is_alone and self.trainer and self.trainer.is_captured:
            self._restart_eagerly("the GPU has too little memory beside the graphs", result)
        self._save_after_failure(result)
        if result.is_io_error:
            # The trial is tried again, and the cause should have time to pass.
            time.sleep(_IO_PAUSE_SECONDS)

    def _describe(self, result: WorkerResult) -> None:
        device = self._distributed.device
        if trainer := self.trainer:
            counters, schedule = trainer.state.counters, trainer.schedule
            result.step, result.reset_steps = counters.step, list(counters.reset_steps)
            result.total_steps, result.epoch_steps = schedule.total_steps, schedule.epoch_steps or 0
            result.parameter_count, result.log_points = (
                trainer.state.parameter_count,
                trainer.take_log_points(),
            )
            # Only a trial that has been evaluated shows how much memory it needs.
            if result.evaluation and not result.failure:
                result.pack_size = best_pack_size(trainer, len(self._process.trainers))
                if device.type != "cpu" and self._distributed.size == 1:
                    result.has_room = leaves_room(device, trainer.config.scaling)
        result.seconds, result.items = self._meter.collect()
        result.peak_memory_bytes = peak_memory_bytes(device)

    def _restart_eagerly(self, reason: str, result: WorkerResult) -> None:
        warn_of_eager(f"{reason}. The steps since the last checkpoint are trained again")
        result.restart_with, result.failure = {"train.capture": False}, None
        self.release()

    def _carry_out(self, request: WorkerRequest, result: WorkerResult) -> Iterator[None]:
        if isinstance(request, CheckRequest):
            self._process.load(self.config_of(request.config), self._files)
            result.found = request.check(self)
        elif isinstance(request, TestRequest):
            self._test(request, result)
        elif isinstance(request, RefineRequest):
            config, family, data = self._untrained(request, step := request.snapshots[-1].step)
            set_step(family.to(self._distributed.device), step)
            refine(request, config, family, data, result)
        elif isinstance(request, StopRequest):
            assert self.trainer
            self.trainer.save(result)
        else:
            if isinstance(request, StartRequest):
                with self._meter.timing("setup"):
                    self._start(request)
                if not self._has_resumed(request, result):
                    return
            assert self.trainer and isinstance(request, TrainRequest)
            if isinstance(request, PauseCheckRequest):
                train_for_pause_check(self.trainer, result)
            else:
                yield from self.trainer.train(request, result)

    def _inputs(
        self, request: StartRequest | TestRequest | RefineRequest, step: int
    ) -> tuple[Config, Splits]:
        """The config at `step`, and its data."""
        config = config_at(self.config_of(request.config), step)
        data = self._process.load(config, self._files)
        require(
            request.data_checksum in (None, self.data.checksum),
            "load_data returned different data on a worker than in the first check: "
            "seed its random choices, and leave its files as they are",
        )
        return config, data

    def _start(self, request: StartRequest) -> None:
        process = self._process
        process.trial_count += 1
        if request.rendezvous:
            self._distributed.join(request.rendezvous)
            self._is_relayed = True
        config, data = self._inputs(request, 0)
        if is_packed := request.is_packed and self._distributed.device.type != "cpu":
            process.begin_pack(config, data)
        checkpoint = Checkpoint.from_file(request.checkpoint) if request.checkpoint else None
        share = self._grid.share_for(config) if self._grid else None
        make_step = partial(choose_step, self._stream, process.captures, is_packed and self.data.loads)
        trainer = Trainer(config, data, self._distributed, self._meter, checkpoint, share, make_step)
        if self._stream:
            # The pack's other trials may use data that was loaded to the GPU on this stream.
            self._stream.stream.synchronize()
        process.trainers[id(self)] = trainer
        process.require_independence()

    def _has_resumed(self, request: StartRequest, result: WorkerResult) -> bool:
        assert self.trainer
        if (reason := self.trainer.setup.why_inexact) and request.must_be_exact:
            result.why_unsaved = reason
            self.release()
            return False
        if reason:
            logger.warning(f"the run goes on, but not as it would have without the interruption: {reason}")
        return True

    def _save_after_failure(self, result: WorkerResult) -> None:
        if (trainer := self.trainer) and trainer.state.counters.step:
            # A broken device cannot be read. The failure to report is the first one.
            with suppress(Exception):
                # Weights that are not finite may be the cause, and must not displace an earlier checkpoint.
                if trainer.recover() and all(
                    parameter.isfinite().all() for parameter in trainer.state.family.parameters()
                ):
                    trainer.save(result, is_alone=True)

    def _untrained(self, request: TestRequest | RefineRequest, step: int) -> tuple[Config, Family, Splits]:
        """The config, a new family and the data, for scoring weights of that step."""
        config, data = self._inputs(request, step - 1)
        config.train.init_from = None
        return config, build_family(config, data["train"]), data

    def _test(self, request: TestRequest, result: WorkerResult) -> None:
        with self._meter.timing("setup"):
            config, family, data = self._untrained(request, request.step)
            parts = [file.content or b"" for file in request.weights.with_needs()]
            load_weights(family, parts, f"trial {request.trial_id}")
            result.input_spec = infer_input_spec(config, family, data["train"])
            set_step(family.to(self._distributed.device), request.step)
        result.val = finite_or_none(score(family, data["val"]))
        if request.wants_figures:
            add_figures(family, data["val"], result)
        if "test" in data:
            result.test = finite_or_none(score(family, data["test"]))
