"""Make a model folder from a checkpoint or from other weights of a run, or export one as published."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from raytrain.command_line import Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("convert", __doc__)
    parser.add_argument("source", metavar="FILE|RUN_DIR|MODEL_DIR")
    parser.add_overrides("overrides a config key, such as data.path")
    parser.add_argument("--config", help="for a file: a YAML file or a built-in's name")
    parser.add_argument(
        "--weights", metavar="NAME", help="of a file: raw or ema; of a run: raw, a decay, or sigma_rel=WIDTH"
    )
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--step", type=int, metavar="N", help="a kept step of a run; default: the last")
    when.add_argument("--epoch", type=int, metavar="N", help="the step at which this many epochs were done")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty folder")
    return parser.run(_convert, arguments)


def _convert(options: Namespace) -> None:
    from raytrain.trainables.family.converting import convert

    convert(**vars(options))


if __name__ == "__main__":
    sys.exit(main())
