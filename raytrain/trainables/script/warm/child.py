"""Makes a fork of the parent into the process that the script's command would have started."""

from __future__ import annotations

import atexit
import builtins
import ctypes
import gc
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType
from typing import Any

import sitecustomize

from raytrain.trainables import fork_safety
from raytrain.trainables.script.warm.imports import Installed, Notes, Recorder
from raytrain.trainables.script.warm.launch import Launch
from raytrain.trainables.script.warm.preloading import WORKING_FOLDER, Preloader, is_in_folder

_HERE = os.path.dirname(__file__)  # noqa: PTH120


class Child:
    """A parent makes this before its first import."""

    def __init__(self, first: Launch, preloader: Preloader, installed: Installed, notes: Notes) -> None:
        self._first, self._preloader, self._installed, self._notes = first, preloader, installed, notes
        self._has_first_entry = not getattr(sys.flags, "safe_path", False)
        self._path = sys.path[self._has_first_entry :]
        # `multiprocessing` holds on to the main module as it is imported.
        entry, self._main = sys.modules["__main__"], ModuleType("__main__")
        vars(self._main).update({"__annotations__": {}} if "__annotations__" in vars(entry) else {})
        vars(self._main).update(__loader__=BuiltinImporter, __builtins__=builtins)
        sys.modules["__main__"] = self._main
        self._ending = _Ending(installed, entry)

    def search_path(self, launch: Launch) -> list[str]:
        own = dict(zip(self._first.python_path(), launch.python_path()))  # noqa: B905
        path = [sitecustomize.moved(own.get(each, each), launch.origin, launch.folder) for each in self._path]
        return [launch.first_entry()] * self._has_first_entry + list(dict.fromkeys(path))

    def become(self, launch: Launch) -> Callable:
        """Gives a function that compiles the script, and gives the call that runs it."""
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
        self._ending.prepare()
        return partial(self._call, launch)

    def _set_variables(self, launch: Launch) -> None:
        """What the imports have set stays, and so does whatever a launcher such as pyenv's has."""
        before, wanted = self._first.variables, launch.variables
        differing = (name for name in {*before, *wanted} if before.get(name) != wanted.get(name))
        for name in {*launch.own, *self._preloader.presets, *differing}:
            if name in wanted:
                os.environ[name] = wanted[name]
            else:
                os.environ.pop(name, None)

    def _call(self, launch: Launch) -> Callable:
        if launch.module:
            return partial(import_module("runpy")._run_module_as_main, launch.module)
        loader = SourceFileLoader("__main__", file := launch.path())
        vars(self._main).update(__loader__=loader, __file__=file, __cached__=None)
        return partial(
            exec, compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(self._main)
        )


def _forget_what_a_new_process_lacks() -> None:
    """`random` seeds itself anew at a fork."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    # The script may yet set TMPDIR.
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None


def hide_own_frames(error: BaseException) -> None:
    """Have the interpreter print this uncaught exception from the script's first frame on."""
    trace, hook = error.__traceback__, sys.excepthook
    while trace and trace.tb_frame.f_code.co_filename.startswith(_HERE):
        trace = trace.tb_next
    sys.excepthook = lambda kind, value, _: hook(kind, value.with_traceback(trace), trace)


class _Ending:
    """The interpreter ends as usual, but it does not take the packages apart, which takes up to a second."""

    def __init__(self, installed: Installed, entry: ModuleType) -> None:
        self._installed, self._at_start = installed, set(sys.modules)
        # Nothing ever frees a frozen cycle, nor what it holds.
        self._kept: list[Any] = [entry]
        self._kept.append(self._kept)
        gc.freeze()
        # The first handler runs last.
        atexit.register(self._keep_packages)

    def prepare(self) -> None:
        """glibc runs the C handlers that come after these, flushes, and skips those of the parent."""
        libc = ctypes.CDLL(None)
        with suppress(AttributeError):
            libc.on_exit(libc._exit, None)
            libc["__cxa_atexit"](libc.fflush, None, None)

    def _keep_packages(self) -> None:
        users = {"__main__"}
        for name in set(sys.modules) - self._at_start:
            with suppress(AttributeError):
                file = object.__getattribute__(sys.modules[name], "__dict__").get("__file__") or "<frozen"
                if self._installed.has_file(file):
                    self._kept.append(sys.modules.pop(name))
                else:
                    users.add(name)
        sys.modules["raytrain's last object"] = _Leftovers(users)  # type: ignore[assignment]


class _Leftovers:
    """Frees the script's objects that a package still refers to, once the interpreter has dropped modules."""

    def __init__(self, modules: set[str]) -> None:
        self._modules = modules

    def __del__(self) -> None:
        gc.collect()
        objects = gc.get_objects()
        scopes = [each for each in objects if type(each) is dict and "__loader__" in each]
        files = [each for each in objects if type(each) in (io.TextIOWrapper, io.BufferedWriter)]
        del objects
        for scope in scopes:
            for name in reversed(list(scope)) if scope.get("__name__") in self._modules else ():
                scope[name] = None
        for file in files:
            with suppress(Exception):
                file.flush()
        files.clear()
