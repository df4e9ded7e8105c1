"""Runs in a script's own process, and reports its W&B calls to the sweep.

The script may have Python 3.8, and an older or a newer wandb than raytrain has.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from raytrain.recording import REPORTS_VARIABLE, report

# With this variable set, a run is offline whatever the script asks for.
OFFLINE_VARIABLE = "RAYTRAIN_WANDB_OFFLINE"


def adapt(wandb: Any) -> None:
    """A wandb that lacks any of these is left alone, and its runs' files are read once the script ends."""
    calls = _Calls()
    try:
        run = import_module("wandb.sdk.wandb_run").Run
        summary = import_module("wandb.sdk.wandb_summary").Summary
        config = import_module("wandb.sdk.wandb_config").Config
        hooks: list[tuple[Any, str, Callable]] = [(wandb, "init", calls.init), (run, "log", calls.log)]
        hooks += [(summary, "update", calls.summarize), (run, "define_metric", calls.define_metric)]
        # Attributes, `dict(config)` and `as_dict` all read through `__getitem__`.
        hooks += [(config, name, calls.read_config) for name in ("__getitem__", "get", "items", "_as_dict")]
        wrapped = [(owner, name, _through(hook, getattr(owner, name))) for owner, name, hook in hooks]
    except (ImportError, AttributeError):
        return
    for owner, name, function in wrapped:
        setattr(owner, name, function)


def _through(hook: Callable, original: Callable) -> Callable:
    return wraps(original)(lambda *arguments, **named: hook(original, *arguments, **named))


class _Calls:
    """Each method stands in for the function of W&B's that it gets first."""

    def __init__(self) -> None:
        self._counts = self._is_config_unread = True

    def init(self, init: Callable, *arguments: Any, **named: Any) -> Any:
        settings = named.get("settings")
        mode = settings.get("mode") if isinstance(settings, dict) else getattr(settings, "mode", None)
        is_disabled = "disabled" in (named.get("mode") or os.environ.get("WANDB_MODE"), mode)
        # A disabled run counts in a script's main process, where it only means to do without W&B.
        multiprocessing = sys.modules.get("multiprocessing")
        self._counts = not (is_disabled and multiprocessing and multiprocessing.parent_process())
        if not self._counts and REPORTS_VARIABLE in os.environ:
            named["dir"] = os.path.dirname(os.environ[REPORTS_VARIABLE])  # noqa: PTH120
        # A disabled run would let the script overwrite the swept values.
        if is_disabled or OFFLINE_VARIABLE in os.environ:
            named["mode"] = "offline"
        # `init` reads the config too.
        is_config_unread, self._is_config_unread = self._is_config_unread, False
        try:
            return init(*arguments, **named)
        finally:
            self._is_config_unread = is_config_unread

    def log(self, log: Callable, run: Any, data: Any, step: Any = None, *arguments: Any, **named: Any) -> Any:
        result = log(run, data, step, *arguments, **named)
        if self._counts:
            report(data, step)
        return result

    def summarize(self, update: Callable, summary: Any, d: Any) -> None:
        update(summary, d)
        if self._counts:
            report(d, kind="final")

    def define_metric(self, define: Callable, run: Any, name: str, *arguments: Any, **named: Any) -> Any:
        if self._counts and named.get("summary"):
            report({name: None}, kind=f"summary={named['summary']}")
        return define(run, name, *arguments, **named)

    def read_config(self, read: Callable, config: Any, *arguments: Any) -> Any:
        """Many scripts only record their arguments in the config, so a swept value would not reach them."""
        value = read(config, *arguments)
        # W&B keeps its own records under this key.
        if self._is_config_unread and arguments[:1] != ("_wandb",):
            self._is_config_unread = False
            report({}, kind="config")
        return value
