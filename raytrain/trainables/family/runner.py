"""Carries out requests on one worker. The trainer and the data stay loaded from one to the next."""

import re
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial

import torch

from raytrain.config.paths import with_paths_moved
from raytrain.config.schema import Config
from raytrain.config.trees import Tree
from raytrain.data.batch_schedule import EvaluationGrid
from raytrain.errors import Failure, require
from raytrain.model.build import build_family, load_weights
from raytrain.model.config import config_at, config_from
from raytrain.model.devices import is_broken
from raytrain.model.family import Family
from raytrain.model.input_spec import infer_input_spec
from raytrain.model.lookup import import_again
from raytrain.model.members import set_step
from raytrain.model.scoring import add_figures, score
from raytrain.model.splits import Splits
from raytrain.model.user_code import UserCode, relocate
from raytrain.output import logger, warnings_into
from raytrain.state.messages import (
    CheckRequest,
    RefineRequest,
    Request,
    SaveRequest,
    StartRequest,
    TestRequest,
    TrainRequest,
    WorkerResult,
)
from raytrain.state.trial import finite_or_none
from raytrain.trainables.family.measure import best_pack_size
from raytrain.trainables.family.process import SharedProcess
from raytrain.trainables.family.process_state import ProcessState, claim
from raytrain.trainables.family.refining import refine
from raytrain.trainables.protocol import PackFailure, Turns, Worker
from raytrain.training.capture.captured_step import CaptureFailed, warn_of_eager
from raytrain.training.capture.choice import choose_step, wants_capture
from raytrain.training.capture.own_stream import OwnStream
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.distributed import DistributedContext
from raytrain.training.loop import Diverged, Trainer
from raytrain.training.meter import Meter, free_memory, peak_memory_bytes, reset_peak_memory

_IO_PAUSE_SECONDS = 1.0
# Python, torch's allocators, cuBLAS and cuDNN each have their own way to say it.
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|ALLOC(ATION)?_FAILED")


class FamilyRunner:
    """Every rank of a trial runs the same requests. The first rank's result is the trial's."""

    def __init__(
        self,
        worker: Worker,
        code: UserCode | None = None,
        process: SharedProcess | None = None,
        grid: EvaluationGrid | None = None,
    ) -> None:
        self._distributed = DistributedContext(worker.rank, worker.size, torch.device(worker.device))
        self._files, self._threads, self._code = worker.files, worker.threads, code or UserCode()
        self._process, self._meter, self._grid = process or SharedProcess(), Meter(), grid
        self._data, self._watch = self._process.data, self._process.data.watch
        self._stream: OwnStream | None = None
        self.trainer: Trainer | None = None
        self._process.members.add(self)

    def turns(self, request: Request) -> Turns:
        if isinstance(request, StartRequest) and self._needs_stream(request):
            self._stream = self._stream or OwnStream(self._distributed.device)
        result = WorkerResult()
        work = self._answer(request, result)
        try:
            with self._process.using_threads(self._threads):
                while self._take_turn(work, result):
                    yield
        except PackFailure:
            self._process.release_all()
            raise
        return result

    def _needs_stream(self, request: StartRequest) -> bool:
        if self._distributed.device.type == "cpu" or self._distributed.size > 1:
            return False
        return self._process.is_pack or wants_capture(request.config["train"].get("capture", "auto"))

    def _take_turn(self, work: Iterator[None], result: WorkerResult) -> bool:
        """False if it was the last."""
        with warnings_into(result.warnings), self._stream.current() if self._stream else nullcontext():
            return next(work, False) is None

    def _answer(self, request: Request, result: WorkerResult) -> Iterator[None]:
        try:
            yield from self._carry_out(request, result)
        except PackFailure:
            raise
        except CaptureFailed as error:
            self._restart_eagerly(str(error), result)
        except Diverged as error:
            result.divergence = str(error)
        except (Exception, SystemExit) as error:
            result.failure, result.is_io_error = Failure.of(error), isinstance(error, OSError)
            if self._process.has_neighbours(self) and _OUT_OF_MEMORY.search(result.failure.message):
                raise PackFailure(f"it ran out of memory ({result.failure.message:.200})") from None
            if self.trainer and self.trainer.is_captured and _OUT_OF_MEMORY.search(result.failure.message):
                self._restart_eagerly("the GPU has too little memory beside the graphs", result)
            self._save_after_failure(result)
            if result.is_io_error:
                # The trial is tried again, and the cause should have time to pass.
                time.sleep(_IO_PAUSE_SECONDS)
        failure = result.failure or result.figures_failure
        if failure and is_broken(self._distributed.device):
            if self._process.has_neighbours(self):
                raise PackFailure(f"its GPU is in error ({failure.message:.200})", has_broken_gpu=True)
            result.failure, result.has_broken_gpu = failure, True
        else:
            self._process.require_unchanged(self, self._watch)
        if trainer := self.trainer:
            counters, result.parameter_count = trainer.state.counters, trainer.state.parameter_count
            result.step, result.total_steps = counters.step, trainer.schedule.total_steps
            result.reset_steps, result.epoch_steps = (
                list(counters.reset_steps),
                trainer.schedule.epoch_steps or 0,
            )
            result.log_points = trainer.take_log_points()
            # Only a trial that has been evaluated shows how much memory it needs.
            if result.evaluation and not result.failure:
                result.pack_size = best_pack_size(trainer, self._process.loaded_trials)
        result.seconds, result.items = self._meter.collect()
        result.peak_memory_bytes = peak_memory_bytes(self._distributed.device)

    def _restart_eagerly(self, reason: str, result: WorkerResult) -> None:
        warn_of_eager(f"{reason}. The steps since the last checkpoint are trained again")
        result.restart_with, result.failure = {"train.capture": False}, None
        self.release()

    def release(self) -> None:
        """Give back what the last trial holds."""
        self.trainer = None
        if self._stream:
            self._stream.drop_graphs()
        # A GPU that is in error can give nothing back.
        with suppress(RuntimeError):
            free_memory(self._distributed.device)
        reset_peak_memory(self._distributed.device)

    def config_of(self, values: Tree) -> Config:
        """With paths that hold on this node, which may share no disk with the driver."""
        if not self._files:
            return config_from(values)
        if self._code.root:
            values = values | {"family": relocate(values["family"], self._files.code_root(self._code))}
        return config_from(with_paths_moved(config_from(values), self._files.local_path))

    def _carry_out(self, request: Request, result: WorkerResult) -> Iterator[None]:
        if isinstance(request, CheckRequest):
            result.found = request.check(self.config_of, self._data)
        elif isinstance(request, TestRequest):
            self._process.release_all()
            self._test(request, result)
        elif isinstance(request, RefineRequest):
            self._process.release_all()
            if not self._distributed.rank:
                config, family, data = self._clean_family(request, step := request.kept[-1].step)
                set_step(family.to(self._distributed.device), step)
                refine(request, config, family, data, result)
        elif isinstance(request, SaveRequest):
            assert self.trainer
            self.trainer.save(result)
        else:
            if isinstance(request, StartRequest):
                with self._meter.timing("setup"):
                    self._start(request)
            assert self.trainer and isinstance(request, TrainRequest)
            yield from self.trainer.train(request, result)

    def _clean_start(
        self, request: StartRequest | TestRequest | RefineRequest, step: int = 0
    ) -> tuple[Config, Splits]:
        """Undo what earlier trials have done to this process. Gives the config at `step`, and its data."""
        self.release()
        self._process.require_unchanged(self, self._data.watch)
        if self._process.clean:
            self._process.clean.restore()
        if self._data.watch.has_changed():
            logger.warning("a trial has changed its data in place, so that is loaded again for the next")
            self._import_again(request.config)
        self._data.release_streams()
        config = config_at(self.config_of(request.config), step)
        data = self._data.load(config)
        require(
            request.data_checksum in (None, self._data.checksum),
            "load_data returned different data on a worker than in the first check: "
            "seed its random choices, and leave its files as they are",
        )
        # What the imports and `load_data` have set is part of every trial.
        self._process.clean, self._watch = ProcessState(), self._data.watch
        return config, data

    def _import_again(self, values: Tree) -> None:
        self._data.release()
        import_again(self.config_of(values).family)

    def _start(self, request: StartRequest) -> None:
        trainer = self._build(request)
        if inherited := claim(trainer.state.family):
            if self._process.has_neighbours(self):
                raise PackFailure(f"the trials share {inherited[0]}: build it anew or copy it", True)
            logger.warning(
                f"{inherited[0]} is shared with an earlier trial, so your modules and your data are loaded "
                "again. To save that time, build it anew or copy it"
            )
            del trainer
            self._import_again(request.config)
            trainer = self._build(request)
            parameters = dict(trainer.state.family.named_parameters())
            if trained := [name for name in claim(trainer.state.family) if name in parameters]:
                raise RuntimeError(
                    f"an earlier trial has trained {trained[0]}, which is shared: build it anew or copy it"
                )
        self._process.note_built(self, trainer)
        if self._stream:
            # The others may use data that was loaded to the GPU on this stream.
            self._stream.stream.synchronize()
        self.trainer = trainer

    def _build(self, request: StartRequest) -> Trainer:
        config, data = self._clean_start(request)
        checkpoint = Checkpoint.from_file(request.checkpoint) if request.checkpoint else None
        share = self._grid.share_for(config) if self._grid else None
        data_key = (config.scaling.pack_size > 1 or self._process.has_neighbours(self)) and self._data.loads
        make_step = partial(choose_step, self._stream, self._process.captures, data_key)
        return Trainer(config, data, self._distributed, self._meter, checkpoint, share, make_step)

    def _save_after_failure(self, result: WorkerResult) -> None:
        if (trainer := self.trainer) and trainer.state.counters.step:
            # A broken device cannot be read. The failure to report is the first one.
            with suppress(Exception):
                # Weights that are not finite may be the cause, and must not displace an earlier checkpoint.
                if trainer.recover() and all(
                    parameter.isfinite().all() for parameter in trainer.state.family.parameters()
                ):
                    trainer.save(result)

    def _clean_family(self, request: TestRequest | RefineRequest, step: int) -> tuple[Config, Family, Splits]:
        """For finished weights of that step."""
        import_again(self.config_of(request.config).family)
        config, data = self._clean_start(request, step - 1)
        config.train.init_from = None
        family = build_family(config, data["train"])
        # A later sweep in this process must not start from these weights.
        claim(family)
        return config, family, data

    def _test(self, request: TestRequest, result: WorkerResult) -> None:
        if self._distributed.rank:
            return self.release()
        with self._meter.timing("setup"):
            config, family, data = self._clean_family(request, request.step)
            parts = [file.content or b"" for file in request.weights.with_needs()]
            load_weights(family, parts, f"trial {request.trial_id}")
            result.input_spec = infer_input_spec(config, family, data["train"])
            set_step(family.to(self._distributed.device), request.step)
        result.val = finite_or_none(score(family, data["val"]))
        if request.wants_figures:
            add_figures(family, data["val"], result)
        if "test" in data:
            result.test = finite_or_none(score(family, data["test"]))
