"""Have a sweep try these values next, as one more trial."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from raytrain.command_line import Parser
from raytrain.errors import require
from raytrain.output import logger, show


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("add", __doc__)
    parser.add_argument("out", metavar="OUT", help="the --out of `tune`")
    parser.add_argument(
        "values",
        nargs="+",
        metavar="KEY=VALUE",
        help="a key that is left out has the baseline's value, or else the middle of its range",
    )
    return parser.run(_add, arguments)


def _add(options: Namespace) -> None:
    from raytrain.reporting.overview import waiting_text
    from raytrain.reporting.status import current_state
    from raytrain.search.typed_values import checked_values, outside_ranges
    from raytrain.storage.folder import Folder
    from raytrain.storage.requests import SteeringRequest, ask, pending

    state = current_state(folder := Folder(options.out))
    require(state.spec.is_sweep, f"{folder} is a single run, which has no other trials")
    request = SteeringRequest(add=checked_values(state, options.values))
    require(request not in pending(folder), "these values have been added already, and are waiting")
    for warning in outside_ranges(state, request.add):
        logger.warning(warning)
    show(ask(folder, request) or waiting_text(current_state(folder)))


if __name__ == "__main__":
    sys.exit(main())
