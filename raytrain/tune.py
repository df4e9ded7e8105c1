"""Search for the best values of a script or a config."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from raytrain.command_line import Parser

_EXAMPLE = (
    "raytrain tune --space 'lr=loguniform(1e-4,1e-2)' --objective val_loss:min -- python train.py --lr={lr}"
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("tune", __doc__, epilog=f"A command to sweep comes last, after --: {_EXAMPLE}")
    parser.add_argument(
        "file", metavar="SPACE", nargs="?", help="a Python file, a W&B sweep file or a built-in's name"
    )
    parser.add_overrides("overrides a config key, and pins it if it is swept")
    parser.add_argument(
        "--space", action="append", metavar="KEY=DOMAIN", help="a swept key, in place of SPACE; repeatable"
    )
    parser.add_argument(
        "--objective", action="append", metavar="METRIC:min|max", help="what to search for; repeatable"
    )
    parser.add_argument(
        "--constraint", action="append", metavar="'METRIC<=LIMIT'", help="a winner must meet it; repeatable"
    )
    parser.add_argument("--pattern", metavar="REGEX", help="finds the objective in what a script prints")
    parser.add_argument(
        "--baseline", action="append", metavar="KEY=VALUE", help="a script's present value; repeatable"
    )
    parser.add_run_flags()
    parser.add_argument("--trials", type=int, metavar="N", help="in all, the baseline included")
    parser.add_argument(
        "--concurrency", type=int, metavar="N", help="trials at a time; default: as many as fit"
    )
    parser.add_argument(
        "--scheduler",
        metavar="NAME",
        help="forecast (default with gp), asha, hyperband, median, pbt, pb2 or fifo",
    )
    parser.add_argument("--search", metavar="NAME", help="gp (default), zoom, sobol, random, grid or tpe")
    parser.add_argument("--warm-start", metavar="DIR|URI", help="an earlier sweep to learn from")
    parser.add_argument("--time-budget", metavar="TIME", help="wall time in all, such as 90s, 45m or 2h")
    parser.add_argument(
        "--confirm", type=int, metavar="SEEDS", help="retrain the best and the baseline on fresh seeds"
    )
    parser.add_argument("--refine-ema", action="store_true", help="rebuild the winner's EMA at other lengths")
    parser.add_argument("--audit", type=int, metavar="N", help="run this many stopped trials to their end")
    parser.add_argument("--trial-timeout", metavar="TIME", help="fail a trial that is silent for this long")
    parser.add_argument("--retry-failed", action="store_true", help="on a resume, run failed trials again")
    parser.add_argument("--dry-run", action="store_true", help="check everything and estimate the cost")
    parser.add_argument("--config", help="the base config, in place of the one that SPACE names")
    words = list(sys.argv[1:] if arguments is None else arguments)
    # Without --space, `--` only ends the flags.
    has_command = "--" in words and any(
        word.partition("=")[0] == "--space" for word in words[: words.index("--")]
    )
    return parser.run(partial(_tune, words), words, has_command)


def _tune(words: list[str], options: Namespace) -> None:
    from raytrain.driver.typed_sweep import typed_sweep

    flags = dict(vars(options))
    given = {
        name: flags.pop(name, None)
        for name in ("file", "space", "command", "objective", "constraint", "pattern", "baseline")
    }
    overrides = flags.pop("overrides")
    if given["space"] and "=" in (given["file"] or ""):
        overrides, given["file"] = [given["file"], *overrides], None
    sweep = typed_sweep(config=options.config, **given)
    sweep._typed = words
    sweep.run(*overrides, **flags)


if __name__ == "__main__":
    sys.exit(main())
