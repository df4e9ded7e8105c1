"""Writes `report.html`, and `next_space.py` where there is advice."""

import shlex

from raytrain.reporting.status import HEARTBEAT_SECONDS
from raytrain.state.sweep_state import SweepState
from raytrain.storage.folder import Folder
from raytrain.storage.trial_logs import TrialLogs

REPORT_FILE = "report.html"
NEXT_SPACE_FILE = "next_space.py"


def write_page(state: SweepState, folder: Folder, logs: TrialLogs, gap_seconds: float) -> None:
    """For a sweep that has not ended, and so has no advice. The next page is due in `gap_seconds`."""
    # The page loads SciPy and Jinja, which `train`, a dry run and a refused command have no use for.
    from raytrain.reporting.html.page import render

    ends = logs.ends(trial.id for trial in state.trials)
    folder.write(REPORT_FILE, render(state, folder, ends, gap_seconds, [], None))


def write_report(state: SweepState, folder: Folder, logs: TrialLogs | None = None) -> list[str]:
    """Write both files, and give the advice as lines for the terminal."""
    from raytrain.reporting.advice.next_space import is_users, next_space
    from raytrain.reporting.advice.rules import advise
    from raytrain.reporting.html.page import NextSpace, render

    advice = advise(state)
    source, command = next_space(state, advice), None
    lines = [f"Advice: {piece.text}" for piece in advice]
    if is_users(state, folder, NEXT_SPACE_FILE):
        note = f"{NEXT_SPACE_FILE} was edited or is in use, and is left alone. The report has the new space."
        lines += [note] if source else []
    elif source:
        folder.write(NEXT_SPACE_FILE, source.encode())
        # A space file has to lie on this machine.
        file = str(folder / NEXT_SPACE_FILE) if folder.local else NEXT_SPACE_FILE
        command = shlex.join(["python", "-m", "raytrain.tune", file])
        command += "" if folder.local else f"  # after downloading it from {folder}"
        lines.append(f"To follow this advice, run: {command}")
    else:
        folder.delete(NEXT_SPACE_FILE)
    ends = (logs or TrialLogs(folder)).ends(trial.id for trial in state.trials)
    revised = NextSpace(source, command) if source else None
    folder.write(REPORT_FILE, render(state, folder, ends, HEARTBEAT_SECONDS, advice, revised))
    return lines
