"""Train one config, or train the winner of a sweep further."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from raytrain.command_line import Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, a built-in's name or a sweep's folder")
    parser.add_overrides()
    parser.add_run_flags()
    return parser.run(_train, arguments)


def _train(options: Namespace) -> dict[str, Any]:
    from raytrain.trainables.family import PRELOAD
    from raytrain.trials.parents import warm_up

    warm_up(PRELOAD)
    from raytrain.config.yaml_text import parse_overrides
    from raytrain.driver.checks import Checks
    from raytrain.driver.continuing import start_of
    from raytrain.driver.plan import plan_run
    from raytrain.driver.request import Request
    from raytrain.driver.run import run_plan
    from raytrain.trainables.family.trainable import FamilyTrainable

    options.overrides = parse_overrides(options.overrides)
    request = Request(**vars(options))
    file, raw, origin = start_of(options.config, request.out)
    with Checks(request) as checks:
        trainable = FamilyTrainable(file, request.overrides, checks, raw=raw, stored=request.stored_spec)
        return run_plan(plan_run(trainable, origin), request, checks)


if __name__ == "__main__":
    sys.exit(main())
