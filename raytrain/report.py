"""Write a sweep's report.html, whether it is finished, running or was killed, or compare several sweeps."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from raytrain.command_line import Parser
from raytrain.errors import RunError, require
from raytrain.output import show
from raytrain.reporting.status import current_state
from raytrain.storage.folder import Folder

_COMPARISON_FILE = "comparison.html"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("sweeps", nargs="+", metavar="SWEEP_DIR|URI", help="the --out of `tune` or `train`")
    parser.add_argument(
        "--out", metavar="FILE", help=f"where several are compared; default: {_COMPARISON_FILE}"
    )
    return parser.run(_report, arguments)


def _report(options: Namespace) -> None:
    folders = list({str(folder): folder for folder in map(Folder, options.sweeps)}.values())
    require(len(folders) == len(options.sweeps), "a sweep is named twice")
    if folders[1:]:
        return _compare(folders, Path(options.out or _COMPARISON_FILE).expanduser())
    require(not options.out, "--out is for comparing several sweeps. The report of one goes into its folder")
    _report_one(folders[0])


def _report_one(folder: Folder) -> None:
    from raytrain.reporting.lessons import lessons_of
    from raytrain.reporting.report_files import REPORT_FILE, write_report
    from raytrain.reporting.tables import parquet_files
    from raytrain.reporting.verdict import verdict

    state = current_state(folder, is_checked=True)
    lessons = lessons_of(state)
    try:
        advice = write_report(state, folder, lessons=lessons)
        if state.status == "interrupted":
            # The tables of a killed sweep may lag behind its state, and still call some trials running.
            for name, content in parquet_files(state).items():
                folder.write(name, content)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error}") from error
    show(*advice, *verdict(state, lessons), f"Report:  {folder / REPORT_FILE}")


def _compare(folders: list[Folder], file: Path) -> None:
    from raytrain.reporting.html.comparison import render_comparison
    from raytrain.reporting.side_by_side import findings, names_of

    require(file.suffix.lower() in (".html", ".htm"), f"--out must name an .html file, got {file}")
    sweeps = dict(zip(names_of(list(map(str, folders))), map(current_state, folders), strict=True))
    try:
        Folder(file.parent).write(file.name, render_comparison(sweeps))
    except OSError as error:
        raise RunError(f"cannot write {file}: {error}") from error
    show(*findings(sweeps), f"Report:  {file.resolve()}")


if __name__ == "__main__":
    sys.exit(main())
