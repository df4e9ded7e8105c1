"""The end of a command: the report, the last lines printed, and what `Sweep.run` returns."""

from typing import Any

from raytrain.errors import RunError
from raytrain.output import logger, results
from raytrain.reporting.lessons import lessons_of
from raytrain.reporting.recommendation import recommendation
from raytrain.reporting.report_files import REPORT_FILE, write_report
from raytrain.reporting.summary import summary_of
from raytrain.reporting.verdict import findings, tally, why_no_winner
from raytrain.state.sweep_state import SweepState
from raytrain.storage.folder import Folder
from raytrain.storage.layout import BEST, PARETO, REFINED
from raytrain.storage.trial_logs import TrialLogs
from raytrain.trainables.protocol import Trainable


def _places(state: SweepState, folder: Folder) -> list[str]:
    lines = []
    if state.refined():
        lines.append(f"Refined: {folder / REFINED}")
    if state.pareto_front():
        lines.append(f"Front:   {folder / PARETO}")
    if state.spec.is_sweep and folder.has(REPORT_FILE):
        lines.append(f"Report:  {folder / REPORT_FILE}")
    return [*lines, f"Results: {folder}"]


def conclude(state: SweepState, folder: Folder, trainable: Trainable, logs: TrialLogs) -> dict[str, Any]:
    winner, is_sweep = state.winner(), state.spec.is_sweep
    lessons = lessons_of(state)
    try:
        lines = write_report(state, folder, logs, lessons) if is_sweep else []
    except OSError as error:
        # A full disk must not cost a finished sweep its answer.
        logger.warning(f"cannot write the report to {folder}: {error}. `raytrain report` tries again")
        lines = []
    summary = {}
    if winner:
        summary = trainable.export(state.config_of(winner.best_segment), summary_of(state, winner)).summary
        lines += [f"{tally(state)}."] if is_sweep else []
        lines += findings(state, winner) + lessons.lines(state)
        lines += trainable.places(state, winner, folder) + _places(state, folder)
        lines += [recommendation(state, winner)] if is_sweep else []
    if not is_sweep and (failure := state.trials[0].failure):
        kept = f". Its best weights until then are in {folder / BEST}" if winner else ""
        raise RunError(f"the run {state.trials[0].status}: {failure.message}{kept}")
    for line in lines:
        (results if winner else logger).info(line)
    if not winner:
        raise RunError(f"no winner: {why_no_winner(state)}. See {folder}")
    return {name: value for name, value in summary.items() if name != "internal"} | {"out": str(folder)}
