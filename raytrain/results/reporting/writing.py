"""Writes `report.html`, and `next_space.py` where there is advice."""

from raytrain.results.record import Record
from raytrain.results.storage import Folder

REPORT_FILE = "report.html"


def write_report(record: Record, folder: Folder) -> list[str]:
    """Gives the advice, as lines for the terminal."""
    return []
