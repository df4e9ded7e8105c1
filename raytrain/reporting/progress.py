"""What goes to stderr while trials run: a live table on a terminal, plain lines in a pipe."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from itertools import chain, zip_longest

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from raytrain.formatting import duration, number, setting, settings
from raytrain.output import erasers, logger
from raytrain.reporting.sizes import at_size, size_name, size_order, sizes_of
from raytrain.reporting.status import trial_status
from raytrain.reporting.time_left import ended_text, time_left_text
from raytrain.reporting.verdict import EqualCurves
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Numbers, Trial

_FRAME_SECONDS = 0.5
_PIPE_SECONDS = 30.0
_ROWS = 12
_COLOURS = {"running": "cyan", "completed": "green", "diverged": "red", "failed": "red"}


class Progress:
    """Prints the trials' progress, unless the logger drops INFO messages."""

    def __init__(self, state: SweepState) -> None:
        self._state = state
        self._equal_curves = EqualCurves()
        self._console = console = Console(stderr=True)
        self._live, self._drawing = self._new_live(), threading.Lock()
        can_redraw = console.is_terminal and not console.is_dumb_terminal
        self._is_terminal = can_redraw and logger.isEnabledFor(logging.INFO)
        self._next_frame = time.monotonic() + (0 if self._is_terminal else _PIPE_SECONDS)

    def _new_live(self) -> Live:
        return Live(console=self._console, auto_refresh=False, redirect_stdout=False, transient=True)

    def evaluated(self, trial: Trial) -> None:
        if not self._state.spec.is_sweep:
            last = trial.evaluations[-1]
            score = f"{self._state.spec.objective.metric} {number(last.objective)} ({last.weights})"
            logger.info(f"step {last.step}/{trial.total_steps}: {score}")

    def ended(self, trial: Trial) -> None:
        if not self._state.spec.is_sweep:
            return
        if not trial.source_trial and (sentence := self._equal_curves.add(trial)):
            logger.warning(sentence)
        end = f"{trial.id} {trial.status} {trial.position}{self._on_proxy(trial)}"
        if trial.failure:
            params = settings(trial.segments[-1].params)
            logger.info(f"{end} ({params}): {trial.failure.message}")
        elif not self._is_terminal:
            objective, metrics = self._state.spec.objective, trial.best.metrics if trial.best else {}
            score = ", ".join(f"{name} {number(metrics.get(name))}" for name in objective.metrics)
            score += (
                " (misses a constraint)" if objective.constraints and not objective.is_met(metrics) else ""
            )
            params = settings(trial.best_segment.params) + (" (baseline)" if trial.is_baseline else "")
            logger.info(f"{end}: {score}  {params}")

    def _on_proxy(self, trial: Trial) -> str:
        return "" if trial.proxy is None else f" {at_size(self._state, trial.proxy)}"

    def show(self, at_once: bool = False) -> None:
        if time.monotonic() < self._next_frame and not (at_once and self._is_terminal):
            return
        training = set(self._state.in_training)
        active = [trial for trial in self._state.trials + self._state.seed_runs if trial.id in training]
        if self._is_terminal:
            with self._drawing:
                erasers[:] = [self._erase]
                self._live.start()
                self._live.update(self._table(active), refresh=True)
        else:
            runs = (trial.runs[-1] if trial.runs else trial for trial in active)
            steps = (
                f"{_name(t)} at step {_steps(t)}{self._on_proxy(t)}{_training_text(t)}"
                for t in runs
                if t.step
            )
            logger.info(", ".join([self._headline(), *steps]))
        self._next_frame = time.monotonic() + (_FRAME_SECONDS if self._is_terminal else _PIPE_SECONDS)

    def close(self) -> None:
        if self._erase in erasers:
            self.show(at_once=True)
            with self._drawing:
                erasers.clear()
                self._live.transient = False
                self._live.stop()

    def _erase(self) -> None:
        """Clear the table before a message is printed. The next frame draws it again below that."""
        with self._drawing:
            if self._live.is_started:
                self._live.stop()
                self._live = self._new_live()

    def _headline(self) -> str:
        state = self._state
        counts = Counter(trial.status for trial in state.trials if trial.status != "running")
        details = ", ".join(f"{count} {status}" for status, count in counts.items())
        headline = f"{duration(state.wall_seconds)}: {ended_text(state, details)}"
        return ", ".join(filter(None, [headline, time_left_text(state)]))

    def _table(self, active: list[Trial]) -> Table:
        state, keys = self._state, list(self._state.spec.space)
        # Each size's leader comes before any size's second.
        leaders = chain(*zip_longest(*(state.ranking(proxy)[:_ROWS] for proxy in reversed(sizes_of(state)))))
        rows = {trial.id: trial for trial in [state.baseline, *active, *leaders] if trial}
        cost = state.spec.objective.cost
        shown = sorted(list(rows.values())[:_ROWS], key=lambda t: (size_order(t), cost(t.objective)))
        table = Table(box=None, caption=self._headline(), caption_justify="left")
        own = {} if state.spec.script else {"loss": lambda t: number(_latest(t).get("loss"))}
        columns: list[tuple[str, Callable[[Trial], str]]] = [
            *([("size", lambda t: size_name(t.proxy))] if state.spec.proxies else []),
            ("runs" if state.spec.average_over else "step", _steps),
            *own.items(),
        ]
        columns.append((state.spec.objective.metric, lambda t: number(t.objective)))
        columns += [("weights", lambda t: t.best.weights if t.best else "")] if own else []
        for heading in ("trial", "status", *(heading for heading, _ in columns), *keys):
            table.add_column(Text(heading), overflow="fold")
        for trial in shown:
            status = trial_status(state, trial)
            cells = [cell(trial) for _, cell in columns]
            cells += [setting(trial.segments[-1].params.get(key)) for key in keys]
            name = Text(f"{trial.id} baseline" if trial.is_baseline else trial.id)
            table.add_row(name, Text(status, _COLOURS.get(status, "dim")), *map(Text, cells))
        return table


def _name(run: Trial) -> str:
    return f"{run.id} {run.run_name}".strip()


def _steps(trial: Trial) -> str:
    return f"{trial.step}/{trial.total_steps}" if trial.total_steps else str(trial.step)


def _latest(trial: Trial) -> Numbers:
    return trial.log_points[-1].values if trial.log_points else {}


def _training_text(trial: Trial) -> str:
    return f" ({trial.log_points[-1]})" if trial.log_points else ""
