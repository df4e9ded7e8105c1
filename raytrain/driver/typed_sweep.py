"""The `Sweep` that the arguments of `tune` describe."""

import os
from pathlib import Path

from raytrain.config.yaml_text import parse_overrides
from raytrain.driver.objectives import typed_constraints, typed_objectives
from raytrain.driver.space_files import read_sweep
from raytrain.driver.sweep import Sweep
from raytrain.errors import InputError, require
from raytrain.search.typed_domains import parse_space


def typed_sweep(
    file: str | None,
    space: list[str] | None,
    command: list[str] | None,
    config: str | None,
    objective: list[str] | None,
    constraint: list[str] | None,
    pattern: str | None,
    baseline: list[str] | None,
) -> Sweep:
    if file and space:
        raise InputError(f"--space takes the place of a space file: give either it or {file}")
    if file:
        sweep = read_sweep(file, config)
    else:
        require(
            space, "give a SPACE, or --space KEY=DOMAIN with a command after -- (see `raytrain tune --help`)"
        )
        require(command or config, "--space needs a command after --, or a --config")
        # A command in quotes arrives as one word.
        is_quoted = command and len(command) == 1 and not os.path.exists(command[0])  # noqa: PTH110
        sweep = Sweep(
            config, parse_space(space or []), command=command[0] if command and is_quoted else command
        )
        sweep._place(None, Path.cwd())
    sweep._amend(
        typed_objectives(objective) if objective else None,
        typed_constraints(constraint) if constraint else None,
        pattern,
        parse_overrides(baseline) if baseline else None,
    )
    return sweep
