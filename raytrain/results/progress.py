"""What goes to stderr while trials run: a live table on a terminal, plain lines in a pipe."""

import sys
import time
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from raytrain.results.wording import duration, number, settings

if TYPE_CHECKING:
    from raytrain.results.record import Record, Trial

_FRAME_SECONDS = 0.5
_PIPE_SECONDS = 30.0
_ROWS = 12
_COLOURS = {"running": "cyan", "completed": "green", "diverged": "red", "failed": "red"}


def say(line: str) -> None:
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError:
        # A closed terminal or pipe is no reason to stop training.
        return


class Progress:
    def __init__(self, record: "Record") -> None:
        self._record = record
        console = Console(stderr=True)
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)
        self._is_terminal = console.is_terminal and not console.is_dumb_terminal
        self._next_frame = time.monotonic() + _PIPE_SECONDS * (not self._is_terminal)

    def evaluated(self, trial: "Trial") -> None:
        if self._record.setup.command == "train":
            last = trial.evaluations[-1]
            metric = self._record.setup.objective.metric
            say(f"step {last.step}/{trial.total_steps}: {metric} {number(last.objective)} ({last.weights})")

    def ended(self, trial: "Trial") -> None:
        if self._record.setup.command == "train":
            return
        if trial.failure:
            say(f"{trial.id} {trial.status}: {trial.failure.message}")
        elif not self._is_terminal:
            score = f"{self._record.setup.objective.metric} {number(trial.objective)}"
            params = settings(trial.best_phase.params) + " (baseline)" * trial.is_baseline
            say(f"{trial.id} {trial.status} at step {trial.step}: {score}  {params}")

    def show(self, training: Collection[str], at_once: bool = False) -> None:
        """`training` has the ids of the trials that a worker is on."""
        if time.monotonic() < self._next_frame and not (at_once and self._is_terminal):
            return
        if self._is_terminal:
            self._live.start()
            self._live.update(self._table(training), refresh=True)
        else:
            trials = self._record.trials + self._record.repeats
            steps = (
                f"{t.id} at step {t.step}/{t.total_steps}" for t in trials if t.id in training and t.step
            )
            say(", ".join([self._headline(), *steps]))
        self._next_frame = time.monotonic() + (_FRAME_SECONDS if self._is_terminal else _PIPE_SECONDS)

    def close(self) -> None:
        if self._live.is_started:
            self.show((), at_once=True)
            self._live.stop()

    def _headline(self) -> str:
        record = self._record
        counts = Counter(trial.status for trial in record.trials if trial.status != "running")
        ended = f"{counts.total()} of {record.setup.trials} trials ended"
        details = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{duration(record.wall_seconds)}: {ended}{f' ({details})' if details else ''}"

    def _table(self, training: Collection[str]) -> Table:
        record, keys = self._record, list(self._record.setup.space)
        active = [trial for trial in record.trials + record.repeats if trial.id in training]
        rows = {trial.id: trial for trial in [*record.trials[:1], *active, *record.ranking()[:_ROWS]]}
        shown = sorted(list(rows.values())[:_ROWS], key=lambda t: record.setup.objective.cost(t.objective))
        table = Table(box=None, caption=self._headline(), caption_justify="left")
        for heading in ("trial", "status", "step", record.setup.objective.metric, "weights", *keys):
            table.add_column(Text(heading), overflow="fold")
        for trial in shown:
            status = "paused" if trial.status == "running" and trial.id not in training else trial.status
            cells = [f"{trial.step}/{trial.total_steps or '?'}", number(trial.objective)]
            cells += [
                trial.best.weights if trial.best else "",
                *(number(trial.phases[-1].params.get(k)) for k in keys),
            ]
            name = Text(trial.id + " baseline" * trial.is_baseline)
            table.add_row(name, Text(status, _COLOURS.get(status, "dim")), *map(Text, cells))
        return table
