"""Makes a fork of the parent into the process that the script's command would have started."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType
from typing import Any

import sitecustomize

from raytrain.trainables import fork_safety
from raytrain.trainables.script.warm.ending import Ending
from raytrain.trainables.script.warm.imports import Installed, Notes, Recorder
from raytrain.trainables.script.warm.launch import Launch
from raytrain.trainables.script.warm.preloading import WORKING_FOLDER, Preloader, is_in_folder


class Child:
    """A parent makes this before its first import."""

    def __init__(self, first: Launch, preloader: Preloader, installed: Installed, notes: Notes) -> None:
        self._first, self._preloader, self._installed, self._notes = first, preloader, installed, notes
        self._has_first_entry = not getattr(sys.flags, "safe_path", False)
        self._path = sys.path[self._has_first_entry :]
        self._has_annotations = "__annotations__" in vars(sys.modules["__main__"])
        self.ending = Ending(installed)

    def search_path(self, launch: Launch) -> list[str]:
        own = dict(zip(self._first.python_path(), launch.python_path()))  # noqa: B905
        path = [sitecustomize.moved(own.get(each, each), launch.origin, launch.folder) for each in self._path]
        return [launch.first_entry()] * self._has_first_entry + list(dict.fromkeys(path))

    def become(self, launch: Launch) -> None:
        self._launch = launch
        os.chdir(launch.folder)
        self._set_variables(launch)
        sitecustomize.folders[:] = launch.origin, launch.folder
        sys.path[:] = [*self._preloader.front, *self.search_path(launch), *self._preloader.back]
        # A package may hold on to the list that it has found in the parent.
        sys.argv = self._preloader.arguments[:] = [launch.file or "-m", *launch.arguments]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv = launch.words
        for names, name in self._preloader.paths:
            if is_in_folder(value := names.get(name)):
                kind: Any = type(value)
                names[name] = kind(str(value).replace(WORKING_FOLDER, launch.folder, 1))
        # A mirror's files may have changed since the parent has listed them.
        for entry in [
            entry for entry in sys.path_importer_cache if not self._installed.has_file(f"{entry}/")
        ]:
            del sys.path_importer_cache[entry]
        fork_safety.reopen_files()
        _forget_what_a_new_process_lacks()
        Recorder(launch, self._installed, self._notes, self._preloader.presets)
        self.ending.begin()

    def _set_variables(self, launch: Launch) -> None:
        """What the imports have set stays, and so does whatever a launcher such as pyenv's has."""
        before, wanted = self._first.variables, launch.variables
        differing = (name for name in {*before, *wanted} if before.get(name) != wanted.get(name))
        for name in {*launch.own, *self._preloader.presets, *differing}:
            if name in wanted:
                os.environ[name] = wanted[name]
            else:
                os.environ.pop(name, None)

    def script(self) -> Callable:
        """The call that runs the script, and puts no frame of its own under the script's."""
        launch, main = self._launch, ModuleType("__main__")
        vars(main).update({"__annotations__": {}} if self._has_annotations else {})
        vars(main).update(__loader__=BuiltinImporter, __builtins__=builtins)
        # `multiprocessing` gives the main module the second name as it is imported.
        sys.modules.update({name: main for name in ("__main__", "__mp_main__") if name in sys.modules})
        if launch.module:
            return partial(import_module("runpy")._run_module_as_main, launch.module)
        loader = SourceFileLoader("__main__", file := launch.path())
        vars(main).update(__loader__=loader, __file__=file, __cached__=None)
        return partial(exec, compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def _forget_what_a_new_process_lacks() -> None:
    """`random` seeds itself anew at a fork."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    # The script may yet set TMPDIR.
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None
