"""Search for a config's best values."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from raytrain.command_line import Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("tune", __doc__)
    parser.add_argument("space", metavar="SPACE", help="a Python file, a W&B sweep file or a built-in's name")
    parser.add_overrides("overrides a config key, and pins it if it is swept")
    parser.add_run_flags()
    parser.add_argument("--trials", type=int, metavar="N", help="in all, the baseline included")
    parser.add_argument(
        "--concurrency", type=int, metavar="N", help="trials at a time; default: as many as fit"
    )
    parser.add_argument(
        "--scheduler", metavar="NAME", help="asha (default), hyperband, median, pbt, pb2 or fifo"
    )
    parser.add_argument("--search", metavar="NAME", help="zoom (default), sobol, random, grid or tpe")
    parser.add_argument("--time-budget", metavar="TIME", help="wall time in all, such as 90s, 45m or 2h")
    parser.add_argument(
        "--confirm", type=int, metavar="SEEDS", help="retrain the best and the baseline on fresh seeds"
    )
    parser.add_argument("--trial-timeout", metavar="TIME", help="fail a trial that is silent for this long")
    parser.add_argument("--retry-failed", action="store_true", help="on a resume, run failed trials again")
    parser.add_argument("--dry-run", action="store_true", help="check everything and estimate the cost")
    parser.add_argument("--config", help="the base config, in place of the one that SPACE names")
    return parser.run(_tune, arguments)


def _tune(options: Namespace) -> None:
    from raytrain.driver.space_files import read_sweep

    flags = {name: value for name, value in vars(options).items() if name not in ("space", "overrides")}
    read_sweep(options.space, options.config).run(*options.overrides, **flags)


if __name__ == "__main__":
    sys.exit(main())
