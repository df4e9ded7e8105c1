"""In a script's own process: what it logs to W&B is reported to the sweep too, and its run stays offline."""

import sys
from functools import wraps
from typing import Any

from raytrain.recording import report

_READERS = ("__getitem__", "__getattr__", "get", "items", "as_dict", "_as_dict")


def adapt(wandb: Any) -> None:
    init = wandb.init

    @wraps(init)
    def offline_init(*arguments: Any, **named: Any) -> Any:
        # A disabled run would let the script overwrite the swept values.
        run = init(*arguments, **named | {"mode": "offline"})
        _report_reading(type(run.config))
        _report_summaries(type(run.summary))
        return run

    run_class = getattr(wandb, "Run", None) or wandb.wandb_run.Run
    log = run_class.log

    @wraps(log)
    def reporting_log(run: Any, data: Any, step: Any = None, *arguments: Any, **named: Any) -> Any:
        result = log(run, data, step, *arguments, **named)
        report(data, step)
        return result

    wandb.init, run_class.log = offline_init, reporting_log


def _report_reading(config_class: Any) -> None:
    """Many scripts only record their own arguments in the config, and a swept value would not reach them."""
    names = [
        name
        for name in _READERS
        if name in vars(config_class) and not hasattr(vars(config_class)[name], "__wrapped__")
    ]
    originals = {name: getattr(config_class, name) for name in names}

    def reporting(method: Any) -> Any:
        @wraps(method)
        def read(*arguments: Any, **named: Any) -> Any:
            if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in ("wandb", "raytrain"):
                report({}, kind="config")
                for name, original in originals.items():
                    setattr(config_class, name, original)
            return method(*arguments, **named)

        return read

    for name, original in originals.items():
        setattr(config_class, name, reporting(original))


def _report_summaries(summary_class: Any) -> None:
    if "update" in vars(summary_class):
        return
    update = summary_class.update

    def reporting_update(summary: Any, values: Any) -> None:
        update(summary, values)
        report(values, kind="final")

    summary_class.update = reporting_update
    summary_class.__setitem__ = lambda summary, key, value: summary.update({key: value})
