"""Train one config, or train the winner of a sweep further."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from raytrain.command_line import Parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("train", __doc__)
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, a built-in's name or a sweep's folder")
    parser.add_overrides()
    parser.add_run_flags()
    return parser.run(_train, arguments)


def _train(options: Namespace) -> None:
    from raytrain.config.loader import Draft, shipped_file, shipped_files
    from raytrain.config.yaml_text import parse_overrides
    from raytrain.driver.check_worker import CheckWorker
    from raytrain.driver.continuing import Origin
    from raytrain.driver.jobs import single_job
    from raytrain.driver.options import Options
    from raytrain.driver.run import run_job
    from raytrain.state.storage import Folder
    from raytrain.state.sweep_state import has_state, read_state
    from raytrain.trainables.family.trainable import FamilyTrainable

    where = Options(
        options.out, options.address, use_ray=not options.no_ray, accept_changes=options.accept_changes
    )
    origin = draft = None
    # A built-in's name never stands for a folder, which `--out` may well have named after it.
    folder = None if options.config in shipped_files("configs", ".yaml") else Folder(options.config)
    if not folder or (folder.local and not has_state(folder)):
        file = shipped_file(options.config, "configs", ".yaml", Path.cwd())
    elif (
        where.out and str(Folder(where.out)) == str(folder) and not (spec := read_state(folder).spec).is_sweep
    ):
        file, draft = Path(spec.config_file), Draft().updated(spec.config)
    else:
        origin = Origin(folder)
        file, draft = Path(origin.config_file), Draft().updated(origin.config)
    with ExitStack() as checks:
        checker = CheckWorker(where, checks) if where.use_ray else None
        job = single_job(
            FamilyTrainable(file, parse_overrides(options.overrides), draft=draft, checker=checker), origin
        )
    run_job(job, where)


if __name__ == "__main__":
    sys.exit(main())
