"""Show whether a sweep is running, its best result so far, and its trials."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence

from raytrain.command_line import Parser
from raytrain.output import show


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("status", __doc__)
    parser.add_argument("out", metavar="OUT", help="the --out of `tune` or `train`")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every trial")
    return parser.run(_status, arguments)


def _status(options: Namespace) -> None:
    from raytrain.reporting.overview import as_json, as_lines
    from raytrain.reporting.status import current_state
    from raytrain.storage.folder import Folder

    state = current_state(folder := Folder(options.out))
    show(json.dumps(as_json(state, folder)) if options.json else "\n".join(as_lines(state, folder)))


if __name__ == "__main__":
    sys.exit(main())
