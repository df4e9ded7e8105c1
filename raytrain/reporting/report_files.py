"""Writes `report.html`, and `next_space.py` where there is advice."""

import shlex

from raytrain.reporting.lessons import Lessons, lessons_of
from raytrain.reporting.status import HEARTBEAT_SECONDS
from raytrain.state.sweep_state import SweepState
from raytrain.storage.folder import Folder
from raytrain.storage.trial_logs import TrialLogs

REPORT_FILE = "report.html"
NEXT_SPACE_FILE = "next_space.py"


def write_page(state: SweepState, folder: Folder, logs: TrialLogs, gap_seconds: float) -> None:
    """Write the page of a running sweep, which has no advice yet. The next is due in `gap_seconds`."""
    # The import is late because it loads Jinja, which `train` and a dry run do not need.
    from raytrain.reporting.html.page import render

    folder.write(REPORT_FILE, render(state, folder, logs, gap_seconds, lessons_of(state), [], None))


def write_report(
    state: SweepState, folder: Folder, logs: TrialLogs | None = None, lessons: Lessons | None = None
) -> list[str]:
    """Write both files, and return the advice as lines for the terminal."""
    from raytrain.reporting.advice.next_space import is_user_owned, next_space
    from raytrain.reporting.advice.rules import advise
    from raytrain.reporting.html.page import NextSpace, render

    lessons = lessons or lessons_of(state)
    advice = advise(state, lessons)
    source, command = next_space(state, advice), None
    lines = [f"Advice: {piece.text}" for piece in advice]
    if is_user_owned(state, folder, NEXT_SPACE_FILE):
        note = f"{NEXT_SPACE_FILE} was edited or is in use, and is left alone. The report has the new space."
        lines += [note] if source else []
    elif source:
        folder.write(NEXT_SPACE_FILE, source.encode())
        # `tune` reads only local space files, so one in a bucket has to be downloaded first.
        file = str(folder / NEXT_SPACE_FILE) if folder.local else NEXT_SPACE_FILE
        command = shlex.join(["python", "-m", "raytrain.tune", file])
        command += "" if folder.local else f"  # after downloading it from {folder}"
        lines.append(f"To follow this advice, run: {command}")
    else:
        folder.delete(NEXT_SPACE_FILE)
    revised = NextSpace(source, command) if source else None
    folder.write(
        REPORT_FILE,
        render(state, folder, logs or TrialLogs(folder), HEARTBEAT_SECONDS, lessons, advice, revised),
    )
    return lines
