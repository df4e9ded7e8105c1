"""Train one config."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from raytrain.command_line import Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file or a built-in's name")
    parser.add_overrides()
    parser.add_cluster_flags()
    return parser.run(_train, arguments)


def _train(options: Namespace) -> None:
    from raytrain.driver.run import Options
    from raytrain.driver.single_run import train

    train(
        options.config, options.overrides, Options(options.out, options.address, use_ray=not options.no_ray)
    )


if __name__ == "__main__":
    sys.exit(main())
