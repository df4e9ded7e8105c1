"""A sweep's report as one page of HTML that needs no other file."""

import base64
import shlex
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.errors import Failure
from raytrain.formatting import number, setting, settings
from raytrain.reporting.advice.rules import Advice, why_no_advice
from raytrain.reporting.equal_training import all_axes
from raytrain.reporting.html.charts.drawing import role_name
from raytrain.reporting.html.sections import key_sections, outcome_sections, time_section
from raytrain.reporting.html.templates import rendered
from raytrain.reporting.html.trials import trial_table
from raytrain.reporting.lessons import Lessons, range_text
from raytrain.reporting.recommendation import recommendation
from raytrain.reporting.status import HEARTBEAT_SECONDS
from raytrain.reporting.tables import swept_values
from raytrain.reporting.time_left import ended_text, estimate, time_left_text
from raytrain.reporting.verdict import findings, tally, verdict
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Evaluation
from raytrain.storage.files import read_checked
from raytrain.storage.folder import Folder
from raytrain.storage.trial_logs import TrialLogs

# Each status has a badge, and words that introduce the command to resume.
_STATUSES = {
    "running": ("Running", "The command to resume it, should it stop"),
    "interrupted": ("Interrupted", "To resume it"),
    "out_of_time": ("Out of time", "To go on, run this with a larger time budget"),
    "finished": ("Finished", ""),
}
_MAX_TRIALS_WITH_FIGURES = 3


@dataclass(frozen=True)
class NextSpace:
    source: str
    # The command is None if `next_space.py` was left alone and so does not hold this source.
    command: str | None


@dataclass(frozen=True)
class _Status:
    word: str
    time: datetime
    share_done: float
    progress: str
    time_left: str | None
    resume_words: str
    resume_command: str
    # The next page is due after the gap. After the silence, the page takes the sweep for dead.
    gap_seconds: float
    silence_seconds: float


@dataclass(frozen=True)
class _Values:
    # Each column's heading has a trial's id and a title.
    headings: list[tuple[str, str]]
    rows: list[tuple[str, list[str]]]


def render(
    state: SweepState,
    folder: Folder,
    logs: TrialLogs,
    gap_seconds: float,
    lessons: Lessons,
    advice: list[Advice],
    next_space: NextSpace | None,
) -> bytes:
    winner = state.winner()
    return rendered(
        "report.html",
        state=state,
        name=folder.name if folder.name.startswith(state.spec.name) else f"{folder.name} ({state.spec.name})",
        in_folder=f"cd {shlex.quote(state.spec.typed_in)} && " if state.spec.typed_in else "",
        status=_status(state, gap_seconds),
        tally=tally(state),
        findings=findings(state, winner, with_settings=False)
        + lessons.lines(state, with_ranges=not lessons.ranges)
        if winner
        else verdict(state),
        recommendation=recommendation(state, winner) if winner and state.spec.is_sweep else None,
        values=_winning_values(state),
        ranges={key: (range_text(good), good) for key, good in lessons.ranges.items()},
        ranges_scope=lessons.scope(state),
        proxies=[settings(values) for values in state.spec.proxies],
        advice=advice,
        why_no_advice=why_no_advice(state),
        next_space=next_space,
        outcome_sections=list(outcome_sections(state)),
        key_sections=list(key_sections(state, lessons)),
        time_sections=list(time_section(state)),
        figures=_figures(state, folder),
        table=trial_table(state, folder, logs.ends(trial.id for trial in state.trials)),
        trial_ids={trial.id for trial in state.trials},
        failures=_failures(state),
        axes=all_axes(state),
    )


def _status(state: SweepState, gap_seconds: float) -> _Status:
    spec, found, (word, resume_words) = state.spec, estimate(state), _STATUSES[state.status]
    return _Status(
        "Failed" if state.error and state.status != "finished" else word,
        datetime.now().astimezone(),
        found.share_done
        if found
        else sum(t.status != "running" for t in state.trials) / state.planned_trials,
        ended_text(state),
        time_left_text(state),
        resume_words,
        spec.resume_command or "the same command with the same --out",
        gap_seconds,
        3 * max(gap_seconds, HEARTBEAT_SECONDS),
    )


def _winning_values(state: SweepState) -> _Values | None:
    """The winner's values, beside the baseline's as the user wrote them."""
    spec, winner, baseline = state.spec, state.winner(), state.baseline
    if not (winner and winner.best and spec.is_sweep):
        return None
    columns: list[tuple[str, str, Evaluation | None, dict[str, Any]]] = [
        (winner.id, role_name(state, "winner"), winner.best, swept_values(state, winner))
    ]
    if baseline and not state.is_unchanged_baseline(winner):
        own = state.swept_values_of(baseline.segments[0]) | (
            {DECAY: spec.config["ema"]["decay"]} if spec.decays else {}
        )
        columns.append((baseline.id, "yours", state.baseline_best(), own))
    rows = [
        (metric, [number(best and best.metrics.get(metric)) for _, _, best, _ in columns])
        for metric in spec.objective.metrics
    ]
    rows += [(key, [_shown(state, key, values.get(key)) for *_, values in columns]) for key in columns[0][3]]
    return _Values([(trial_id, title) for trial_id, title, _, _ in columns], rows)


def _shown(state: SweepState, key: str, value: Any) -> str:
    return "none (raw weights)" if state.spec.decays and key == DECAY and value is None else setting(value)


def _figures(state: SweepState, folder: Folder) -> list[tuple[str, str]]:
    """Captions and PNG files in base 64: the winner's, or else the best trials' latest."""
    winner, result = state.winner(), state.test_result_of(state.winner())
    if winner and result and result.figures:
        sources = {f"{winner.id}, best weights": result.figures}
    else:
        trials = [trial for trial in state.ranking() or state.trials if trial.figures]
        sources = {f"{trial.id}, latest": trial.figures for trial in trials[:_MAX_TRIALS_WITH_FIGURES]}
    found = []
    for source, figures in sources.items():
        for name, file in figures.items():
            # A figure may be missing, since a running sweep replaces them.
            if content := read_checked(folder, file):
                found.append((f"{name} ({source})", base64.b64encode(content).decode()))
    return found


def _failures(state: SweepState) -> list[tuple[Failure, list[str]]]:
    """Group the trials by their error's message and place, and put the most frequent error first."""
    found: dict[tuple[str, str], tuple[Failure, list[str]]] = {}
    for trial in state.trials + state.seed_runs:
        if failure := trial.failure:
            found.setdefault((failure.message, failure.signature), (failure, []))[1].append(trial.id)
    return sorted(found.values(), key=lambda each: -len(each[1]))
