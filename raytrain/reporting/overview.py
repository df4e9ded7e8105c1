"""What `raytrain status` prints, as lines or as JSON."""

import json
import shlex
from collections import Counter
from contextlib import suppress
from typing import Any

from raytrain.formatting import counted, duration, number, setting, settings
from raytrain.reporting.status import is_unfinished, trial_status
from raytrain.reporting.summary import summary_of
from raytrain.reporting.tables import swept_values
from raytrain.reporting.time_left import ended_text, time_left_text
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial
from raytrain.storage.folder import Folder
from raytrain.storage.layout import BEST, SUMMARY_FILE
from raytrain.storage.requests import pending

# The table has every unfinished trial, and this many others of each size.
_ENDED_ROWS = 20
# Only the process that has exported the winner knows these fields.
_EXPORTED_FIELDS = ("versions", "command")


def state_word(state: SweepState) -> str:
    if not state.spec.is_sweep and any(trial.failure for trial in state.trials):
        return "failed"
    return "failed" if state.error and state.status != "finished" else state.status


def best_summary(state: SweepState, folder: Folder) -> dict[str, Any] | None:
    """From the state, since `best/` may lag behind it or be half written."""
    if not ((winner := state.winner()) and winner.best):
        return None
    summary = summary_of(state, winner) | ({"command": None} if state.spec.script else {})
    with suppress(FileNotFoundError, ValueError, KeyError):
        stored = json.loads(folder.read(f"{BEST}/{SUMMARY_FILE}"))
        if stored["trial_id"] == winner.id:
            summary |= {name: stored[name] for name in _EXPORTED_FIELDS if name in stored}
    return {name: value for name, value in summary.items() if name != "internal"}


def as_json(state: SweepState, folder: Folder) -> dict[str, Any]:
    trials = [
        {
            "trial_id": trial.id,
            "status": trial_status(state, trial),
            "step": trial.step,
            "objective": trial.objective,
            "params": swept_values(state, trial),
        }
        | ({"proxy": trial.proxy} if state.spec.proxies else {})
        for trial in state.trials
    ]
    return {"state": state_word(state), "best": best_summary(state, folder), "trials": trials}


def as_lines(state: SweepState, folder: Folder) -> list[str]:
    lines = [headline(state), *filter(None, [state.error]), best_text(state), "", *_table(state)]
    for request in pending(folder):
        lines += [f"Waiting to be added: {settings(request.add)}"] if request.add else []
        lines += [f"Waiting to be stopped: {', '.join(request.stop)}"] if request.stop else []
    return lines + resume_lines(state)


def headline(state: SweepState) -> str:
    word = state_word(state).replace("_", " ").capitalize()
    parts = [f"{word} {'for' if state.status == 'running' else 'after'} {duration(state.wall_seconds)}"]
    if state.spec.is_sweep:
        counts = Counter(trial_status(state, t) for t in state.trials if not is_unfinished(state, t))
        parts.append(ended_text(state, ", ".join(f"{count} {status}" for status, count in counts.items())))
    parts += filter(None, [time_left_text(state) if state.status == "running" else None])
    return f"{', '.join(parts)}."


def best_text(state: SweepState) -> str:
    if not ((winner := state.winner()) and winner.best):
        return "There is no winner." if state.has_ended else "There is no winner yet."
    score = f"{state.spec.objective.metric} {number(winner.best.objective)}"
    return f"{'Best' if state.has_ended else 'Best so far'}: {winner.id}, {score}."


def resume_lines(state: SweepState) -> list[str]:
    return [] if state.status in ("running", "finished") else [_how_to_resume(state)]


def waiting_text(state: SweepState) -> str:
    """For a request that no driver has answered."""
    if state.status == "running":
        return "The sweep has not answered yet. The request stays, and is carried out once the sweep sees it."
    return f"The sweep is not running, so the request waits until it does. {_how_to_resume(state)}"


def _how_to_resume(state: SweepState) -> str:
    spec = state.spec
    budget = " with a larger --time-budget" if state.status == "out_of_time" else ""
    place = f"cd {shlex.quote(spec.typed_in)} && " if spec.typed_in else ""
    return f"To resume{budget}, run: {place}{spec.resume_command or 'the same command with the same --out'}"


def _table(state: SweepState) -> list[str]:
    """Each size has its own ranks, best first, since scores compare only within a size."""
    spec, shown = state.spec, list[Trial]()
    for proxy in [None, *range(len(spec.proxies))]:
        ranked = {trial.id: trial for trial in state.ranking(proxy) + state.at_size(proxy)}.values()
        shown += [
            t for n, t in enumerate(ranked) if n < _ENDED_ROWS or t.is_baseline or t.status == "running"
        ]
    left_out = len(state.trials) - len(shown)
    shown += [run for run in state.seed_runs if run.status == "running"]
    keys = list(spec.space)
    rows = [["trial", "status", spec.step_name, spec.objective.metric, *keys]]
    for trial in shown:
        values = swept_values(state, trial)
        role = " baseline" if trial.is_baseline else "" if trial.proxy is None else f" proxy {trial.proxy}"
        steps = f"{trial.step}/{trial.total_steps}" if trial.total_steps else str(trial.step)
        cells = [trial_status(state, trial), steps, number(trial.objective)]
        rows.append([trial.id + role, *cells, *(setting(values.get(key)) for key in keys)])
    # A user's value may hold a line break, or a terminal's control codes.
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines + ([f"--json also lists the {counted(left_out, 'other trial')}."] if left_out else [])
