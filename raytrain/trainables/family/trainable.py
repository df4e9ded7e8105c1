"""A `Family` and its config, as something to sweep."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from raytrain.config.loader import read_draft
from raytrain.config.paths import input_paths
from raytrain.config.schema import CHANGES, DECAY, Config
from raytrain.config.trees import flatten, nest, within
from raytrain.config.typed import plain
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.fingerprints import digest_of
from raytrain.errors import require
from raytrain.model.build import build_family
from raytrain.model.config import build_config, config_at, config_from
from raytrain.model.family import available_device, loss_weights
from raytrain.model.folder import model_files
from raytrain.model.input_spec import infer_input_spec
from raytrain.model.lookup import BUILT_IN, find_family, use_current_code
from raytrain.model.scoring import objective_of
from raytrain.model.splits import DatasetCache
from raytrain.model.user_code import user_code
from raytrain.output import logger
from raytrain.state.export import ModelFiles
from raytrain.state.summary import WEIGHTS_FILE
from raytrain.state.sweep_state import SweepSpec, SweepState
from raytrain.state.trial import Trial
from raytrain.trainables.device import refuse_unusable_gpu, show_local_device
from raytrain.trainables.family import changes, checks
from raytrain.trainables.family.measure import measure
from raytrain.trainables.family.process_state import ProcessState
from raytrain.trainables.family.runner import FamilyRunner
from raytrain.trainables.protocol import Measurement, PreflightResult, Runner, Values, Worker
from raytrain.training.ema import ema_warnings
from raytrain.training.lr_schedules import warmup_steps

# A sweep has one family, one objective and one kind of worker.
_FIXED = ["family", "objective", "wandb", CHANGES, "scaling.workers", "scaling.accelerator_type"]
_FIXED += [
    "scaling.cpus_per_worker",
    "scaling.gpus_per_worker",
    "scaling.wait_seconds",
    "scaling.reuse_workers",
]


class FamilyTrainable:
    """A `Trainable` that runs in the shared loop.

    `typed` comes from the command line. `fixed` and the swept values come from a file in `folder`.
    """

    fixed_keys = _FIXED
    conflicts = staticmethod(changes.conflicts)

    def __init__(
        self, file: Path, typed: Values, fixed: Values | None = None, folder: Path | None = None
    ) -> None:
        self._file, self._folder, self._overrides = file, folder, (fixed or {}) | flatten(typed)
        self._draft = read_draft(file).updated(fixed or {}, folder).updated(typed)
        use_current_code(str(self._draft.values.get("family")), self._draft.folder_of("family"))
        self._config = config = build_config(self._draft)
        self.baseline, self.scaling, self.wandb = flatten(plain(config)), config.scaling, config.wandb
        self.derived_keys = [key for key, value in self._draft.values.items() if "${" in str(value)]
        self._data, self._code = DatasetCache(), user_code(config.family)

    def _config_of(self, values: Values) -> Config:
        return config_from(self.baseline, values)

    def resolve(self, params: Values) -> Values:
        return flatten(plain(build_config(self._draft.updated(params, self._folder))))

    def value_of(self, key: str, values: Values) -> Any:
        known, parts = self.baseline | values, key.split(".")
        if key in known:
            return known[key]
        if parts[0] == "loss_weights" and len(parts) > 1:
            return loss_weights(find_family(self._config.family), self._config).get(".".join(parts[1:]), 1.0)
        if within(key, "optim.models"):
            # One model's optimizer setting falls back on the shared one.
            return known.get(".".join(["optim", *parts[3:]]))
        section = {name.removeprefix(f"{key}."): v for name, v in known.items() if within(name, key)}
        return nest(section) or None

    def warmup_steps(self, values: Values) -> int:
        config = self._config_of(values)
        return max(warmup_steps(config.optim.schedule, self._schedule.steps_per_epoch), config.ema.start_step)

    def preflight(self) -> PreflightResult:
        config, data, start = self._config, self._data, self._config.train.init_from
        train = data.load(config)["train"]
        self._clean = ProcessState()
        family = build_family(config, train)
        self._schedule, self._objective = BatchSchedule(config, train), objective_of(config, family)
        weights = (start / WEIGHTS_FILE).read_bytes() if start else None
        spec = SweepSpec(
            "train",
            plain(config),
            self._objective,
            str(self._file),
            overrides=plain(self._overrides),
            code_digest=self._code.digest(),
            data_fingerprint=data.fingerprint(config),
            start_digest=hashlib.sha256(weights).hexdigest()[:16] if weights else "",
            file_digests={k: digest_of([p]) for k, p in input_paths(config).items() if within(k, "model")},
            data_keys=sorted(data.keys),
            input_spec=infer_input_spec(config, family, train),
        )
        require(
            data.is_unchanged(),
            f"{type(family).__name__}.__init__ changes the data in place, but trials share it: use a copy",
        )
        checks.check_terms(config, data, family)
        if config.objective.metric and (metrics := checks.probe_metrics(config, data, family)):
            self._objective.read(metrics)
        for change in config.train.changes:
            configs = [config, config_at(config, change.step)]
            for key in flatten(change.values):
                checks.check_changeable(f"{CHANGES} cannot set {key}", configs, data)
        steps = self._schedule.total_steps, self._schedule.eval_every_steps
        return PreflightResult(spec, *steps, self._code, data.checksum)

    def check_trials(
        self, samples: Sequence[Values], mutations: Mapping[str, list[Values]], first_rung: int
    ) -> None:
        # Swept or derived, a key that varies shows in the samples.
        for key, value in {key: value for values in samples[::-1] for key, value in values.items()}.items():
            if within(key, "optim.models", "loss_weights"):
                checks.check_terms(self._config_of({key: value}), self._data)
            # The built-in families never see the loss weights.
            if within(key, "loss_weights") and self._config.family not in BUILT_IN:
                configs = [self._config_of({key: weight}) for weight in (0.5, 2.0)]
                checks.check_objective_is_unscaled(key, self._objective.metric, configs, self._data)
        for key, trials in mutations.items():
            configs = [self._config_of(values) for values in trials]
            checks.check_changeable(f"the scheduler cannot mutate {key}", configs, self._data)
        tracked = next(({DECAY: v[DECAY]} for v in samples if isinstance(v.get(DECAY), list)), {})
        for warning in ema_warnings(self._config_of(tracked).ema, self._schedule.total_steps, first_rung):
            logger.warning(warning)

    def measure(self, values: Values) -> Measurement:
        config = self._config_of(values)
        return measure(config, self._data.load(config))

    def local_runner(self) -> Runner:
        worker = Worker(device=self._local_device, threads=self.scaling.threads)
        return FamilyRunner(worker, data=self._data, clean=self._clean)

    @cached_property
    def _local_device(self) -> str:
        """Chosen and printed once, however many runners there are."""
        device, gpus = available_device(self.scaling), self.scaling.gpus_per_worker
        refuse_unusable_gpu(gpus)
        require(
            device.type == "cuda" or not gpus,
            f"scaling.gpus_per_worker is {gpus}, but this machine has no GPU",
        )
        show_local_device(device.type == "cuda", gpus)
        return device.type

    def remote_runner(self) -> Callable[[Worker], Runner]:
        # Workers load their own.
        self._data.release()
        return partial(FamilyRunner, code=self._code)

    def export(self, state: SweepState, trial: Trial) -> ModelFiles:
        return model_files(state, trial, self._code)
