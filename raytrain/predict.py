"""Write a model folder's outputs: samples, keypoints, flow fields or actions."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from raytrain.command_line import Parser
from raytrain.output import show


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("predict", __doc__)
    parser.add_argument("model", metavar="MODEL_DIR", help="such as OUT/best")
    parser.add_overrides("overrides a config key, such as data.path or seed")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_trust()
    return parser.run(_predict, arguments)


def _predict(options: Namespace) -> None:
    from raytrain.model.inference import predict

    show(*predict(options.model, options.overrides, Path(options.out), options.trust_remote_code))


if __name__ == "__main__":
    sys.exit(main())
