"""The program of a warm parent: python FLAGS entry.py LISTENER_FD LAUNCH_FD HOME NAME.

Each script is forked inside `_serve`, and then runs from here, with only this file's frame under its own.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from raytrain.trainables.script.warm.child import Child

# Any Python gets as far as this line, and its message becomes the reason for a cold start.
if sys.hexversion < 0x03090000 or sys.implementation.name != "cpython":
    sys.exit("a warm start needs CPython 3.9 or later")


def _serve() -> "Child":
    """raytrain's imports leave no trace, since a module of the user's may have the name of any of them."""
    import os
    import types

    path, before = list(sys.path), set(sys.modules)
    sys.path[:] = [entry for entry in path if os.path.basename(entry).startswith(("python3", "lib-dynload"))]  # noqa: PTH119
    package = sys.modules["raytrain"] = types.ModuleType("raytrain")
    package.__path__ = [__file__.rsplit(os.sep, 4)[0]]
    from raytrain.trainables.script.warm import parent

    sys.path[:] = path
    for name in set(sys.modules) - before - {*sys.builtin_module_names, "random"}:
        del sys.modules[name]
    return parent.serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])


child = _serve()
try:
    child.script()()
    sys.exit()
except BaseException as error:
    child.ending.note(error)
    raise
