"""A `Family` and its config, as something to sweep."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from raytrain.config.loader import RawConfig, read_raw_config
from raytrain.config.optim import optim_for
from raytrain.config.paths import files_under, input_paths
from raytrain.config.schema import CHANGES, DECAY, Config, EmaConfig, EvaluationGrid
from raytrain.config.trees import Tree, flatten, nest, value_at, within
from raytrain.config.typed import plain
from raytrain.config.uris import uri_of
from raytrain.errors import InputError, require
from raytrain.messages import CheckRequest, WorkerResult
from raytrain.model.config import build_config, config_from, defaults_for
from raytrain.model.devices import available_device
from raytrain.model.family import loss_weights
from raytrain.model.folder import config_text, model_files
from raytrain.model.lookup import BUILT_IN, find_family, use_current_code
from raytrain.model.optimizer_classes import arguments_for
from raytrain.model.splits import DatasetCache
from raytrain.model.user_code import user_code
from raytrain.output import logger
from raytrain.state.objective import Objective
from raytrain.state.spec import SweepSpec
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Trial
from raytrain.storage.downloads import expire_downloads
from raytrain.storage.folder import Folder
from raytrain.storage.layout import BEST, CONFIG_FILE, ModelFiles
from raytrain.trainables.device import refuse_unusable_gpu
from raytrain.trainables.family import changes
from raytrain.trainables.family.inspection import (
    ConfigOf,
    Inspection,
    inspect_baseline,
)
from raytrain.trainables.family.measure import measure
from raytrain.trainables.family.proxies import RunLength, as_proxy, run_length
from raytrain.trainables.family.runner import FamilyRunner
from raytrain.trainables.family.size_limit import within_limit
from raytrain.trainables.family.swept_keys import inspect_trials
from raytrain.trainables.family.workload import FamilyWorkload
from raytrain.trainables.protocol import (
    Checker,
    Measurement,
    PreflightResult,
    SweptKey,
    Values,
    Workload,
)
from raytrain.training.ema import ema_warnings
from raytrain.training.lr_schedules import full_size_schedule, warmup_steps

# A sweep has one family, one objective and one kind of worker.
_FIXED = ["family", "objective", "wandb", CHANGES, "scaling.workers", "scaling.accelerator_type"]
_FIXED += [
    "scaling.cpus_per_worker",
    "scaling.gpus_per_worker",
    "scaling.wait_seconds",
    "scaling.reuse_workers",
    "scaling.trials_per_worker",
]
# A cluster's head node is sized for bookkeeping, and the checks hold up to three models at once.
_DRIVER_MODEL_BYTES = 128 * 2**20
_START = "train.init_from"

Found = TypeVar("Found")


class FamilyTrainable:
    """A `Trainable` that runs in the shared loop.

    `typed` comes from the command line. `fixed` and the swept values come from a file in `folder`.
    A `raw` is the config of a stored trial, and stands in for what `file` holds.
    `extended` adds a sweep's constraints and further objectives to the config's. `stored` is what is resumed.
    """

    is_script, has_baseline, has_checkpoints, keeps_progress = False, True, True, True
    fixed_keys = _FIXED

    def __init__(
        self,
        file: Path,
        typed: Values,
        checker: Checker,
        fixed: Values | None = None,
        folder: Path | None = None,
        raw: RawConfig | None = None,
        extended: Callable[[Objective], Objective] = replace,
        stored: SweepSpec | None = None,
    ) -> None:
        self._extended, self._is_resumed = extended, bool(stored or raw)
        self._file, self._folder, self._overrides = file, folder, (fixed or {}) | flatten(typed)
        raw = (raw or read_raw_config(file)).updated(fixed or {}, folder).updated(typed)
        self._old_defaults = stored.old_defaults if stored else {}
        self._raw = raw.with_defaults(self._old_defaults)
        use_current_code(str(self._raw.values.get("family")), self._raw.folder_of("family"))
        expire_downloads()
        self._config = config = build_config(self._raw)
        self.baseline, self.scaling, self.wandb = flatten(plain(config)), config.scaling, config.wandb
        self.derived_keys = [key for key, value in self._raw.values.items() if "${" in str(value)]
        self._code, self._checker, self._checks_on_worker = user_code(config.family), checker, False
        # The tests of the built-in families show that they resume exactly.
        self.needs_pause_check = config.family not in BUILT_IN
        self._grid: EvaluationGrid | None = None
        self._proxy_lengths: dict[str, RunLength] = {}
        self._optimizer_modules: set[str] = set()
        self._note_optimizers(config)

    def _note_optimizers(self, config: Config) -> None:
        """Check their classes and options. One of the user's own is part of the code."""
        for optim in (config.optim, *(optim_for(config.optim, model) for model in config.optim.models)):
            arguments_for(optim)
            if (module := optim.name.rpartition(":")[0]) and module not in self._optimizer_modules:
                self._optimizer_modules.add(module)
                self._code = user_code(config.family, self._optimizer_modules)

    def conflicts(self, old: SweepSpec, new: SweepSpec) -> list[str]:
        return changes.conflicts(old, new, defaults_for(self._raw, self._config.family))

    def _config_of(self, values: Values) -> Config:
        return config_from(self.baseline, values)

    def resolve(self, params: Values) -> Values:
        return flatten(plain(self._built(params)))

    def _built(self, params: Values) -> Config:
        self._note_optimizers(config := build_config(self._raw.updated(params, self._folder)))
        return config

    def shrunk(self, params: Values, proxy: Values) -> Values:
        # A swept key that follows from the proxy's keys differs by trial, and no check runs between trials.
        length = self._length_of({key: value for key, value in proxy.items() if key not in params})
        steps = self._found.steps_per_epoch, self._found.total_steps, self._found.eval_every_steps
        full_length = RunLength(self._config.train.batch_size, *steps)
        return as_proxy(self._built(params | proxy), self._built(params), proxy, length, full_length)

    def _length_of(self, proxy: Values) -> RunLength:
        """Only the data tells how long an epoch is."""
        if repr(proxy) not in self._proxy_lengths:
            values = self.resolve(proxy)
            self._proxy_lengths[repr(proxy)] = self._check(partial(run_length, values), values)
        return self._proxy_lengths[repr(proxy)]

    def proxy_run(self, proxy: Values) -> PreflightResult:
        values = self.shrunk({}, proxy)
        try:
            found = self._check(partial(inspect_baseline, values, self._extended, self._is_resumed), values)
        except InputError as error:
            if (start := values[_START]) and _START not in proxy and Path(start).name in str(error):
                raise InputError(
                    f"{error}. Or have the proxy set {_START} to null or to smaller weights, "
                    "or pass --no-proxies"
                ) from error
            raise
        interval, *_ = values["proxy_of.eval_share"] or [found.eval_every_steps]
        return self._preflight_of(nest(values), replace(found, eval_every_steps=interval))

    def value_of(self, key: str, values: Values) -> Any:
        known, parts = self.baseline | values, key.split(".")
        if key in known:
            return known[key]
        if parts[0] == "loss_weights" and len(parts) > 1:
            return loss_weights(find_family(self._config.family), self._config).get(".".join(parts[1:]), 1.0)
        if (value := value_at(known, key)) is None and within(key, "optim.models") and parts[3:]:
            # One model's optimizer setting falls back on the shared one.
            return value_at(known, ".".join(["optim", *parts[3:]]))
        return value

    def warmup_steps(self, values: Values) -> int:
        config, found = self._config_of(values), self._found
        scheduled = warmup_steps(full_size_schedule(config), found.total_steps, found.steps_per_epoch)
        longest = max(scheduled, found.own_warmup_steps)
        if not (proxy_of := config.proxy_of):
            return max(longest, self._ema_of(values).start_step)
        epoch_steps = round(found.steps_per_epoch * proxy_of.epoch_ratio / proxy_of.step_ratio)
        return max(
            round(longest / proxy_of.step_ratio), proxy_of.shortened(config.ema, epoch_steps).start_step
        )

    def _ema_of(self, values: Values) -> EmaConfig:
        return self._config_of(values).ema.in_steps(self._found.steps_per_epoch)

    def preflight(self) -> PreflightResult:
        found = self._found
        self._grid = EvaluationGrid(self._config.train, Fraction(found.eval_every_steps, found.total_steps))
        return self._preflight_of(plain(self._config), found)

    def _preflight_of(self, config: Tree, found: Inspection) -> PreflightResult:
        spec = SweepSpec(
            "train",
            config,
            found.objective,
            str(self._file),
            overrides=plain(self._overrides),
            old_defaults=self._old_defaults,
            code_digest=self._code.digest(),
            **found.inputs,
        )
        return PreflightResult(
            spec, found.total_steps, found.eval_every_steps, self._code, found.data_checksum
        )

    @cached_property
    def _found(self) -> Inspection:
        """On this machine if it can be, since bad input is then refused before a worker is paid for."""
        check = partial(inspect_baseline, self.baseline, self._extended, self._is_resumed)
        if not self._checker.is_on_cluster:
            return self._check(check)
        reason = _missing_input(self.baseline)
        if not reason:
            result = self._answer(partial(within_limit, _DRIVER_MODEL_BYTES, check))
            if result.failure and result.failure.signature.startswith(FileNotFoundError.__name__):
                reason = f"This machine lacks an input ({result.failure.message.partition(': ')[2]})"
            elif found := _found_in(result):
                return found
        logger.info(f"{reason or 'The model is large'}, so a worker checks the model and the data")
        self._checks_on_worker = True
        return self._check(check)

    def _check(self, check: Callable[[ConfigOf, DatasetCache], Found], values: Values | None = None) -> Found:
        return _found_in(self._answer(check, values))

    def _answer(
        self, check: Callable[[ConfigOf, DatasetCache], Any], values: Values | None = None
    ) -> WorkerResult:
        """The check gets the data of these settings, by default the baseline's."""
        request = CheckRequest(
            partial(_call_with_inputs, check), nest(values) if values else plain(self._config)
        )
        on_worker = self._checks_on_worker or (
            values and self._checker.is_on_cluster and _missing_input(values)
        )
        return self._checker.answer(self, request, bool(on_worker))

    def check_trials(self, samples: Sequence[Values], keys: Mapping[str, SweptKey], first_rung: int) -> None:
        if samples or keys:
            self._check(partial(inspect_trials, self.baseline, self._found.objective.metric, samples, keys))
        tracked = next(({DECAY: v[DECAY]} for v in samples if isinstance(v.get(DECAY), list)), {})
        for warning in ema_warnings(self._ema_of(tracked), self._found.total_steps, first_rung):
            logger.warning(warning)

    def check_options(self, spec: SweepSpec, confirm: bool, refine_ema: bool) -> None:
        is_keeping = self._config.train.keep_every_steps or self._config.train.keep_every_epochs
        require(
            not refine_ema or (is_keeping and (spec.decays or self._config.ema.decay)),
            "--refine-ema needs a family with an ema.decay, and with train.keep_every_steps or "
            "train.keep_every_epochs set to about a sixteenth of the run",
        )

    def measure(self, segment: ConfigSegment, pack_size: int) -> Measurement:
        values = self.baseline | segment.values | {"scaling.trials_per_worker": pack_size}
        return self._check(partial(_measured, values), values)

    def has_changed(self, spec: SweepSpec) -> bool:
        """Every trial imports the files as they were at the start."""
        return False

    def staged(self, folder: Folder | None) -> AbstractContextManager[None]:
        return nullcontext()

    def workload(self) -> Workload:
        return FamilyWorkload(self._code, self._grid, has_data=self.scaling.workers == 1)

    def local_device(self) -> str:
        device, gpus = available_device(self.scaling), self.scaling.gpus_per_worker
        refuse_unusable_gpu(gpus)
        require(
            device.type != "cpu" or not gpus,
            f"scaling.gpus_per_worker is {gpus}, but this machine has no GPU",
        )
        return device.type

    def places(self, state: SweepState, trial: Trial, folder: Folder) -> list[str]:
        return [f"Model:   {folder / BEST}"]

    def export(self, config: Tree, summary: dict[str, Any]) -> ModelFiles:
        return model_files(config, summary, self._code)

    def rerun_files(self, state: SweepState, trial: Trial) -> dict[str, bytes]:
        return {CONFIG_FILE: config_text(flatten(state.config_of(trial.segments[-1])))}


def _missing_input(values: Values) -> str | None:
    for key, path in input_paths(config_from(values)).items():
        if uri_of(path):
            return f"{key} is a URI"
        # A path that the config only implies may well be absent.
        if values.get(key, True) and not files_under(path):
            return f"This machine has no file at {key}, {path}"
    return None


def _call_with_inputs(check: Callable[[ConfigOf, DatasetCache], Found], runner: FamilyRunner) -> Found:
    return check(runner.config_of, runner.data)


def _measured(values: Values, config_of: ConfigOf, data: DatasetCache) -> Measurement:
    return measure(config := config_of(values), data.load(config))


def _found_in(result: WorkerResult) -> Any:
    if result.failure:
        raise result.failure.as_error()
    return result.found
