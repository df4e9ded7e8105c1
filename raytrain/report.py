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
    from raytrain.reporting.report_files import REPORT_FILE, write_report
    from raytrain.reporting.verdict import verdict
    from raytrain.state.storage import Folder
    from raytrain.state.sweep_state import read_state

    folder = Folder(options.sweep)
    try:
        state = read_state(folder)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error}") from error
    try:
        advice = write_report(state, folder)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error}") from error
    print(*advice, *verdict(state), f"Report:  {folder / REPORT_FILE}", sep="\n")


if __name__ == "__main__":
    sys.exit(main())
