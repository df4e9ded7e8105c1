"""Write a sweep's report.html, whether it is finished, running or was killed."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from raytrain.command_line import Parser
from raytrain.errors import InputError, RunError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("sweep", metavar="SWEEP_DIR|URI", help="the --out of `tune` or `train`")
    return parser.run(_report, arguments)


def _report(options: Namespace) -> None:
    from raytrain.results.record import read_record
    from raytrain.results.storage import Folder

    folder = Folder(options.sweep)
    try:
        record = read_record(folder)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error}") from error

    from raytrain.results.reporting.writing import REPORT_FILE, write_files
    from raytrain.results.verdict import verdict

    try:
        advice = write_files(record, folder)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error}") from error
    print(*advice, *verdict(record), f"Report:  {folder / REPORT_FILE}", sep="\n")


if __name__ == "__main__":
    sys.exit(main())
