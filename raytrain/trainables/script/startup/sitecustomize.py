"""Python runs this as a trial's script starts, since its folder is on PYTHONPATH.

It lets the script import raytrain from any environment, and adapts `wandb` once the script imports that.
"""

import os
import sys
from importlib.machinery import PathFinder

# pathlib is avoided, since importing it would slow the start of every script.
_HERE = os.path.dirname(__file__)  # noqa: PTH120


class _RaytrainFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [_HERE.rsplit(os.sep, 4)[0]]) if name == "raytrain" else None


class _WandbFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "wandb":
            return None
        found = (
            finder.find_spec(name, path)
            for finder in sys.meta_path
            if finder is not cls and hasattr(finder, "find_spec")
        )
        spec = next(filter(None, found), None)
        # A folder of W&B's logs named `wandb` is found too, but has no loader.
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                from raytrain.trainables.script.wandb_calls import adapt

                adapt(module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _WandbFinder)
sys.meta_path.append(_RaytrainFinder)
# This file shadows the environment's own `sitecustomize`, so that one is run from here.
_shadowed = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _HERE])
if _shadowed:
    import importlib.util

    _shadowed.loader.exec_module(importlib.util.module_from_spec(_shadowed))
