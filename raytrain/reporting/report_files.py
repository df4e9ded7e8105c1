"""Writes `report.html`, and `next_space.py` where there is advice."""

from raytrain.state.storage import Folder
from raytrain.state.sweep_state import SweepState

REPORT_FILE = "report.html"
NEXT_SPACE_FILE = "next_space.py"


def write_report(state: SweepState, folder: Folder) -> list[str]:
    """Write both files, and give the advice as lines for the terminal."""
    # These load SciPy and Jinja, which `train`, a dry run and a refused command have no use for.
    from raytrain.reporting.advice.next_space import is_users, next_space
    from raytrain.reporting.advice.rules import advise
    from raytrain.reporting.html.page import render

    advice = advise(state)
    source, is_kept = next_space(state, advice), is_users(state, folder, NEXT_SPACE_FILE)
    lines = [f"Advice: {piece.text}" for piece in advice]
    if is_kept:
        note = f"{NEXT_SPACE_FILE} was edited or is in use, and is left alone. The report has the new space."
        lines += [note] if source else []
    elif source:
        folder.write(NEXT_SPACE_FILE, source.encode())
        lines.append(f"A space that follows this advice: {folder / NEXT_SPACE_FILE}")
    else:
        folder.delete(NEXT_SPACE_FILE)
    page = render(state, folder, advice, source, is_saved=not is_kept)
    folder.write(REPORT_FILE, page.encode(errors="backslashreplace"))
    return lines
