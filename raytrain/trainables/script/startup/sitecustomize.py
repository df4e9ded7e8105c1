"""Python runs this as a trial's script starts, since its folder is on PYTHONPATH.

It lets the script import raytrain from any environment, takes the project's modules from the trial's mirror,
and adapts `wandb` once the script imports that.
"""

# pathlib is avoided, since importing it would slow the start of every script.
# ruff: noqa: PTH110, PTH120, PTH206
import os
import sys
from importlib.machinery import PathFinder

_HERE = os.path.dirname(__file__)
_PYTHONS_OWN = os.path.dirname(os.__file__)
# The project and its mirror. A warm parent has no mirror, and each of its children sets its own.
folders = [os.environ.get("RAYTRAIN_PROJECT", ""), os.environ.get("RAYTRAIN_MIRROR")]


def is_installed(path):
    parts = path.split(os.sep)
    is_pythons_own = (path + os.sep).startswith(_PYTHONS_OWN + os.sep)
    return is_pythons_own or "site-packages" in parts or "dist-packages" in parts or "lib-dynload" in parts


def moved(path, origin, mirror):
    """A path of the project's, as an editable install gives it, has its counterpart in the mirror."""
    if not (mirror and (path + os.sep).startswith(origin + os.sep)) or is_installed(path):
        return path
    counterpart = mirror + path[len(origin) :]
    return counterpart if os.path.exists(counterpart) and not path.startswith(mirror) else path


def _in_mirror(path):
    return moved(path, *folders)


def find_after(finder, name, path, target):
    """What the finders after this one find."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, found), None)


def is_for_import():
    """Whether a finder's caller goes on to import the module, which `importlib.util.find_spec` does not."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "_find_spec" and frame.f_back:
        frame = frame.f_back
    return bool(frame.f_back) and frame.f_back.f_code.co_name == "_find_and_load_unlocked"


class _TopLevelFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        # Another release of raytrain in the script's environment may report in another form.
        if name == "raytrain":
            return PathFinder.find_spec(name, [_HERE.rsplit(os.sep, 4)[0]])
        spec = find_after(cls, name, path, target) if path is None else None
        # A folder of W&B's logs named `wandb` is found too, but has no location.
        if not (spec and spec.has_location):
            return spec
        if name == "wandb":
            spec.loader.exec_module = _adapting(spec.loader.exec_module)
        elif _in_mirror(spec.origin) != spec.origin:
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, _in_mirror(spec.origin))
        return spec


def _adapting(execute):
    def exec_module(module):
        execute(module)
        from raytrain.trainables.script.wandb_calls import adapt

        adapt(module)

    return exec_module


sys.path[:] = map(_in_mirror, sys.path)
sys.meta_path.insert(0, _TopLevelFinder)
# This file shadows the environment's own `sitecustomize`, so that one is run from here.
_shadowed = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _HERE])
if _shadowed:
    import importlib.util

    _shadowed.loader.exec_module(importlib.util.module_from_spec(_shadowed))
