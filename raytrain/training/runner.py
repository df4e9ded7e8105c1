"""Carries out orders on one worker. The loop and the data stay loaded from one order to the next."""

import gc
import math
import time

import torch

from raytrain.config.reading import config_at, config_from
from raytrain.errors import Failure, require
from raytrain.families.base import Family
from raytrain.families.datasets import Data
from raytrain.training.building import build_family, dump_weights, load_weights
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.data import DataKeeper
from raytrain.training.ema import RAW
from raytrain.training.loop import Diverged, Loop
from raytrain.training.meter import Meter, peak_memory_bytes
from raytrain.training.orders import Evaluation, Examination, Order, Outcome, finite_or_none
from raytrain.training.ranks import Deadline, Ranks
from raytrain.training.scoring import objective_of, render_figures, score
from raytrain.training.stand_ins import sufficient_form

# Between evaluations, a checkpoint is taken this often, unless that would take over a twentieth of the time.
_CHECKPOINT_EVERY_SECONDS = 60
_CHECKPOINT_TIME_RATIO = 20


class Runner:
    """Every rank of a trial runs the same orders. The first rank's outcome is the trial's."""

    def __init__(self, ranks: Ranks, data: DataKeeper | None = None) -> None:
        self._ranks, self._data = ranks, data or DataKeeper()
        self._meter = Meter()
        self._loop: Loop | None = None
        self._next_save = math.inf
        self._compiled_model: object = None

    def run(self, order: Order | Examination) -> Outcome:
        outcome = Outcome()
        try:
            if isinstance(order, Examination):
                self._examine(order, outcome)
            else:
                self._train(order, outcome)
        except Diverged as error:
            outcome.divergence = str(error)
        except (Exception, SystemExit) as error:
            outcome.failure = Failure.of(error)
            if self._loop and self._loop.is_whole and self._loop.counters.step:
                self._save_after_failure(self._loop, outcome)
        if loop := self._loop:
            outcome.step, outcome.total_steps = loop.counters.step, loop.plan.total_steps
            outcome.reset_steps = list(loop.counters.reset_steps)
            outcome.parameter_count = loop.parameter_count
        outcome.seconds, outcome.items = self._meter.collect()
        outcome.peak_memory_bytes = peak_memory_bytes(self._ranks.device)
        return outcome

    def release(self) -> None:
        """Give back what the last trial holds."""
        if self._loop:
            self._loop.feed.close()
        self._loop = None
        if self._ranks.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._ranks.device)

    def _take_up(self, order: Order) -> None:
        assert order.config
        self.release()
        self._config = config_from(order.config)
        checkpoint = Checkpoint.from_bytes(order.checkpoint) if order.checkpoint else None
        counters = checkpoint.facts["counters"] if checkpoint else {"step": 0, "evaluated_step": 0}
        # A change comes into force only after the evaluation at its step.
        self._build(counters["step"] - (counters["evaluated_step"] < counters["step"]), checkpoint)
        require(
            order.data_checksum in (None, self._data.checksum),
            "load_data gave a worker other data than it gave the driver: seed its random choices",
        )
        self._next_save = time.monotonic() + _CHECKPOINT_EVERY_SECONDS

    def _build(self, step: int, checkpoint: Checkpoint | None) -> Loop:
        """A loop with the values that are in force after `step` steps."""
        self.release()
        config = config_at(self._config, step)
        if config.train.compile and config.model != self._compiled_model:
            # torch gives up compiling a function after a few variants, and a sweep has many.
            torch.compiler.reset()
            self._compiled_model = config.model
        loop = Loop(config, self._data.load(config), self._ranks, self._meter)
        if checkpoint:
            loop.load(checkpoint)
        self._later_changes = [change.step for change in config.train.changes if change.step > step]
        self._loop = loop
        return loop

    def _train(self, order: Order, outcome: Outcome) -> None:
        if order.config:
            with self._meter.phase("setup"):
                self._take_up(order)
        loop = self._loop
        assert loop
        settings, deadline = self._config.train, Deadline(self._ranks, order.seconds)
        save = order.save or time.monotonic() > self._next_save
        while order.seconds:
            step = loop.counters.step
            if not self._evaluation_is_due(loop):
                require(step < loop.plan.total_steps, f"the run has done its {loop.plan.total_steps} steps")
                if step in self._later_changes:
                    with self._meter.phase("setup"):
                        checkpoint = loop.save()
                        # A GPU may have no room for two.
                        del loop
                        loop = self._build(step, checkpoint)
                loop.step()
                step += 1
            is_last = step >= loop.plan.total_steps
            if self._evaluation_is_due(loop):
                self._evaluate(loop, order, outcome)
                save = order.save_at_end or not is_last
            elif _every(settings.checkpoint_every_steps, step):
                save = True
            elif not (_every(settings.figures_every_steps, step) or deadline.has_passed()):
                continue
            if _every(settings.figures_every_steps, step) or (is_last and order.figures_at_end):
                with loop.using(outcome.evaluation.weights if outcome.evaluation else RAW):
                    self._draw(loop.family, loop.data["val"], outcome)
            break
        if save:
            self._save(loop, outcome)

    @staticmethod
    def _evaluation_is_due(loop: Loop) -> bool:
        step = loop.counters.step
        return loop.plan.evaluates_at(step) and loop.counters.evaluated_step < step

    def _evaluate(self, loop: Loop, order: Order, outcome: Outcome) -> None:
        objective = objective_of(loop.config, loop.family)
        while True:
            scores = loop.evaluate()
            costs = {name: objective.cost(objective.read(metrics)) for name, metrics in scores.items()}
            best = min(costs, key=costs.__getitem__)
            if math.isfinite(costs[best]):
                break
            loop.reset("objective")
        step = loop.counters.step
        outcome.evaluation = Evaluation(
            step=step,
            number=math.ceil(step / loop.plan.eval_every_steps),
            scores={name: finite_or_none(metrics) for name, metrics in scores.items()},
            weights=best,
            objective=scores[best][objective.metric],
            training=finite_or_none(loop.close_interval()),
        )
        with self._meter.phase("checkpoint"):
            if math.isfinite(costs[RAW]):
                loop.mark_good()
            if costs[best] < order.cost_to_beat and self._ranks.rank == 0:
                with loop.using(best):
                    outcome.weights = dump_weights(loop.family)

    def _save(self, loop: Loop, outcome: Outcome) -> None:
        if self._ranks.rank == 0:
            started = time.monotonic()
            with self._meter.phase("checkpoint"):
                outcome.checkpoint = loop.save().to_bytes()
            now = time.monotonic()
            self._next_save = now + max(_CHECKPOINT_EVERY_SECONDS, _CHECKPOINT_TIME_RATIO * (now - started))

    def _save_after_failure(self, loop: Loop, outcome: Outcome) -> None:
        try:
            # Weights that are not finite may be the cause, and must not displace an earlier checkpoint.
            if all(parameter.isfinite().all() for parameter in loop.family.parameters()):
                self._save(loop, outcome)
        except Exception:
            # A broken device cannot be read. The failure to report is the first one.
            outcome.checkpoint = None

    def _draw(self, family: Family, data: Data, outcome: Outcome) -> None:
        if self._ranks.rank == 0:
            with self._meter.phase("figures"):
                try:
                    outcome.figures = render_figures(family, data)
                except Exception as error:
                    outcome.figures_failure = Failure.of(error)

    def _examine(self, order: Examination, outcome: Outcome) -> None:
        self.release()
        if self._ranks.rank:
            return
        with self._meter.phase("setup"):
            config = config_at(config_from(order.config, {"train.init_from": None}), order.step - 1)
            data = self._data.load(config)
            family = build_family(config, data["train"])
            load_weights(family, order.weights, f"trial {order.trial_id}")
            outcome.stand_in = sufficient_form(config, family, data["train"])
            family.to(self._ranks.device)
        self._draw(family, data["val"], outcome)
        if "test" in data:
            with self._meter.phase("evaluation"):
                outcome.test = finite_or_none(score(family, data["test"]))


def _every(interval: int | None, step: int) -> bool:
    return interval is not None and step % interval == 0
