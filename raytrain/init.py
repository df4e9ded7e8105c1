"""Write a small working family, config and space to edit."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from raytrain.command_line import Parser
from raytrain.errors import InputError, require

_FILES = ("family.py", "config.yaml", "space.py")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("init", __doc__)
    parser.add_argument("folder", metavar="DIR", type=Path, help="made if need be; no file is overwritten")
    return parser.run(_init, arguments)


def _init(options: Namespace) -> None:
    folder: Path = options.folder
    for name in _FILES:
        require(not (folder / name).exists(), f"{folder / name} exists already")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes((Path(__file__).with_name("scaffold") / name).read_bytes())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    print(f"Wrote {', '.join(_FILES)} in {folder}. Sweep them with:")
    print(f"  python -m raytrain.tune {shlex.quote(str(folder / 'space.py'))}")


if __name__ == "__main__":
    sys.exit(main())
