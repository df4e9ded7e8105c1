"""Search for the best values of a script or a config."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.command_line import Parser
from raytrain.errors import InputError, require

if TYPE_CHECKING:
    from raytrain.driver.sweep import Sweep

# Each of these flags replaces the argument of `Sweep` that has its name.
_ARGUMENTS = ("score", "pattern", "metrics", "resume_with", "shared", "keep_files")
_NOT_FLAGS = (
    "file",
    "overrides",
    "space",
    "command",
    "objective",
    "constraint",
    "baseline",
    "average_over",
    *_ARGUMENTS,
)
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
    parser.add_argument(
        "--score",
        choices=["last", "best", "mean"],
        help="which of a trial's reports counts; default: last for a script, best for a config",
    )
    parser.add_argument(
        "--average-over",
        action="append",
        metavar="KEY=A,B,...",
        help="run each trial once for each value, and score the mean; repeatable",
    )
    parser.add_argument("--pattern", metavar="REGEX", help="finds the objective in what a script prints")
    parser.add_argument(
        "--baseline", action="append", metavar="KEY=VALUE", help="a script's present value; repeatable"
    )
    parser.add_argument("--metrics", metavar="GLOB", help="files of a trial's folder that hold its metrics")
    parser.add_argument(
        "--resume-with", metavar="WORDS", help="makes a script go on from its files: --resume-with=--resume"
    )
    parser.add_argument(
        "--shared", action="append", metavar="PATH", help="a path that a script's trials share; repeatable"
    )
    parser.add_argument("--keep-files", choices=["all", "best"], help="whose files stay; default: all")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--proxy",
        action="append",
        dest="proxies",
        metavar="KEY=VALUE,...",
        help="a cheaper form of the training, for most trials; repeatable, cheapest first",
    )
    sizes.add_argument(
        "--no-proxies", action="store_const", const=[], dest="proxies", help="train only at full size"
    )
    parser.add_argument(
        "--no-baseline",
        action="store_const",
        const=False,
        dest="train_baseline",
        help="leave out the trial with your own values",
    )
    parser.add_argument("--target", type=float, metavar="SCORE", help="end once a completed trial has it")
    parser.add_run_flags()
    parser.add_argument("--trials", type=int, metavar="N", help="in all, with the baseline and proxies")
    parser.add_argument(
        "--concurrency", type=int, metavar="N", help="trials at a time; default: as many as fit"
    )
    parser.add_argument(
        "--scheduler",
        metavar="NAME",
        help="forecast (default with gp), asha, hyperband, median, pbt, pb2 or fifo",
    )
    parser.add_argument("--search", metavar="NAME", help="gp (default), sobol, random, grid or tpe")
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
    return parser.run(partial(_tune, words), words, has_command="--" in words)


def _tune(words: list[str], options: Namespace) -> dict[str, Any]:
    if options.space and "=" in (options.file or ""):
        # Without a SPACE, the parser has taken the first override for one.
        options.overrides, options.file = [options.file, *options.overrides], None
    options.proxies = options.proxies and list(map(_proxy, options.proxies))
    flags = {name: value for name, value in vars(options).items() if name not in _NOT_FLAGS}
    return _with_goals(_sweep(options), options).run(*options.overrides, command_line=words, **flags)


def _sweep(options: Namespace) -> "Sweep":
    # These imports take a second, which `--help` does without.
    from raytrain.driver.space_files import read_sweep
    from raytrain.driver.sweep import Source, Sweep
    from raytrain.search.typed_domains import parse_space

    command = getattr(options, "command", None)
    if options.file:
        require(
            not options.space, f"--space takes the place of a space file: give either it or {options.file}"
        )
        require(not command, f"a command after -- needs --space in place of {options.file}")
        return read_sweep(options.file, options.config, bool(options.proxies))
    require(
        options.space,
        "give a SPACE, or --space KEY=DOMAIN with a command after -- (see `raytrain tune --help`)",
    )
    require(command or options.config, "--space needs a command after --, or a --config")
    # A command in quotes arrives as one word.
    if command and len(command) == 1 and not os.path.exists(command[0]):  # noqa: PTH110
        command = command[0]
    return Sweep(
        options.config, parse_space(options.space), command=command, _source=Source(None, Path.cwd())
    )


def _with_goals(sweep: "Sweep", options: Namespace) -> "Sweep":
    from raytrain.config.yaml_text import parse_overrides
    from raytrain.state.objective import objectives_of

    baseline = options.baseline and {**(sweep.baseline or {}), **parse_overrides(options.baseline)}
    listed = options.average_over and parse_overrides(map(_as_list, options.average_over))
    objective = _objectives(options.objective) if options.objective else sweep.objective
    # A file's target is a score of the file's objective.
    is_same_goal = (
        objective and sweep.objective and objectives_of(objective)[0] == objectives_of(sweep.objective)[0]
    )
    return replace(
        sweep,
        target=sweep.target if is_same_goal or not options.objective else None,
        average_over=listed or sweep.average_over,
        objective=objective,
        constraints=_constraints(options.constraint) if options.constraint else sweep.constraints,
        baseline=baseline or sweep.baseline,
        **{name: value for name in _ARGUMENTS if (value := getattr(options, name)) is not None},
    )


def _proxy(text: str) -> dict[str, Any]:
    from raytrain.config.yaml_text import parse_overrides

    # A comma begins the next key, unless it lies in brackets or quotes.
    words, depth = [""], 0
    for token in re.findall(r"""(?<==)(?:"[^"]*"|'[^']*')|,\s*|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if re.fullmatch(r",\s*", token) and not depth:
            words.append("")
        else:
            words[-1] += token
    is_valid = all(re.match(r"[^=\s]+=\S", word) for word in words)
    require(is_valid, f"--proxy needs KEY=VALUE,..., as in width=32,epochs=2; got '{text}'")
    return parse_overrides(words)


def _as_list(text: str) -> str:
    key, _, values = text.partition("=")
    require(key and values, f"--average-over needs a key and its values, as in fold=0,1,2; got '{text}'")
    is_list = values.startswith("[") and "[" not in values[1:]
    return text if is_list else f"{key}=[{values}]"


def _objectives(texts: list[str]) -> list[tuple[str, str]]:
    for text in texts:
        require(":" in text, f"--objective needs METRIC:min or METRIC:max, got '{text}'")
    return [(metric, mode.lower()) for metric, _, mode in (text.rpartition(":") for text in texts)]


def _constraints(texts: list[str]) -> dict[str, tuple[str, float]]:
    found = {}
    for text in texts:
        try:
            metric, relation, limit = (part.strip() for part in re.split("([<>]=?)", text))
            require(metric not in found, "")
            found[metric] = relation, float(limit)
        except ValueError:
            raise InputError(
                f"--constraint needs one limit for each metric, in quotes, such as 'latency<=5'; got '{text}'"
            ) from None
    return found


if __name__ == "__main__":
    sys.exit(main())
