"""Score a model folder, and print the metrics as JSON."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout

from raytrain.command_line import Parser
from raytrain.output import show


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("evaluate", __doc__)
    parser.add_argument("model", metavar="MODEL_DIR", help="such as OUT/best")
    parser.add_overrides("overrides a config key, such as data.path")
    parser.add_argument("--split", choices=["val", "test"], default="val", help="default: val")
    parser.add_trust()
    return parser.run(_evaluate, arguments)


def _evaluate(options: Namespace) -> None:
    from raytrain.model.inference import evaluate

    # What a family prints must not spoil the JSON.
    with redirect_stdout(sys.stderr):
        metrics = evaluate(options.model, options.overrides, options.split, options.trust_remote_code)
    show(json.dumps(metrics, indent=2))


if __name__ == "__main__":
    sys.exit(main())
