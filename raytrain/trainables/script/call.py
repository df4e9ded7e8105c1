"""Calls a swept function in a process of its own: python call.py FILE, where FILE has what to call."""

import pickle
import signal
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path

from raytrain.recording import report


def main(file: str) -> None:
    folders, pickled, params, named, metric = pickle.loads(Path(file).read_bytes())
    del sys.argv[1:]
    # This file's neighbours must not hide the user's modules of the same names.
    sys.path[:] = [folder for folder in sys.path if folder != str(Path(__file__).resolve().parent)]
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    # A function that is stopped can then save in a `finally`.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        returned = pickle.loads(pickled)(params, **named)
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)
    if returned is not None:
        report(returned if isinstance(returned, Mapping) else {metric: returned}, kind="returned")


if __name__ == "__main__":
    main(sys.argv[1])
