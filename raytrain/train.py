"""Train one config."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from raytrain.command_line import Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file or a built-in's name")
    parser.add_overrides()
    parser.add_run_flags()
    return parser.run(_train, arguments)


def _train(options: Namespace) -> None:
    from raytrain.config.loader import shipped_file
    from raytrain.config.yaml_text import parse_overrides
    from raytrain.driver.jobs import single_job
    from raytrain.driver.options import Options
    from raytrain.driver.run import run_job
    from raytrain.trainables.family.trainable import FamilyTrainable

    where = Options(
        options.out, options.address, use_ray=not options.no_ray, accept_changes=options.accept_changes
    )
    file = shipped_file(options.config, "configs", ".yaml", Path.cwd())
    run_job(single_job(FamilyTrainable(file, parse_overrides(options.overrides))), where)


if __name__ == "__main__":
    sys.exit(main())
