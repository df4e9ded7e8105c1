"""Train one config, or train the winner of a sweep further."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from raytrain.command_line import Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, a built-in's name or a sweep's folder")
    parser.add_overrides()
    parser.add_run_flags()
    return parser.run(_train, arguments)


def _train(options: Namespace) -> None:
    from raytrain.trainables.family import PRELOAD
    from raytrain.trials.parents import warm_up

    warm_up(PRELOAD)
    from raytrain.config.yaml_text import parse_overrides
    from raytrain.driver.checking import Checks
    from raytrain.driver.continuing import start_of
    from raytrain.driver.earlier_sweeps import begun_in
    from raytrain.driver.jobs import single_job
    from raytrain.driver.options import Options
    from raytrain.driver.run import run_job
    from raytrain.trainables.family.trainable import FamilyTrainable

    where = Options(
        options.out, options.address, use_ray=not options.no_ray, accept_changes=options.accept_changes
    )
    file, raw, origin = start_of(options.config, where.out)
    with Checks(where) as checks:
        overrides, begun = parse_overrides(options.overrides), begun_in(where.out)
        trainable = FamilyTrainable(file, overrides, checks, raw=raw, begun=begun)
        run_job(single_job(trainable, origin), where, checks)


if __name__ == "__main__":
    sys.exit(main())
