"""`raytrain NAME` is `python -m raytrain.NAME`."""

import sys
from importlib import import_module

from raytrain.errors import suggest

COMMANDS = ("tune", "train", "status", "stop", "add", "evaluate", "predict", "convert", "report", "init")


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        return import_module(f"raytrain.{name}").main(arguments)
    if name not in ("-h", "--help"):
        print(f"error: unknown command '{name}': {suggest(name, COMMANDS)}", file=sys.stderr)
        return 2
    print("usage: raytrain COMMAND [--help]\n")
    for command in COMMANDS:
        print(f"  {command:10}{import_module(f'raytrain.{command}').__doc__}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
