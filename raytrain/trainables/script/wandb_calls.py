"""Runs in a script's own process: reports its W&B calls to the sweep, and keeps its run offline.

The script may have an older Python and an older wandb than raytrain has.
"""

from functools import lru_cache, wraps
from typing import Any

from raytrain.recording import report

# Attributes, `dict(config)` and `as_dict` all read through `__getitem__`.
_CONFIG_READERS = ("__getitem__", "get", "items", "_as_dict")
_once: Any = lru_cache(maxsize=None)


def adapt(wandb: Any) -> None:
    run_class = wandb.sdk.wandb_run.Run
    init, log = wandb.init, run_class.log

    @wraps(init)
    def offline_init(*arguments: Any, **named: Any) -> Any:
        # A disabled run would let the script overwrite the swept values.
        run = init(*arguments, **{**named, "mode": "offline"})
        # The config is wrapped only now, since `init` reads it too.
        for name in _CONFIG_READERS:
            _wrap_config_reader(type(run.config), name)
        _wrap_summary(type(run.summary))
        return run

    @wraps(log)
    def reporting_log(run: Any, data: Any, step: Any = None, *arguments: Any, **named: Any) -> Any:
        result = log(run, data, step, *arguments, **named)
        report(data, step)
        return result

    wandb.init, run_class.log = offline_init, reporting_log


@_once
def _wrap_config_reader(config_class: Any, name: str) -> None:
    """Many scripts only record their own arguments in the config, so a swept value would not reach them."""
    read = getattr(config_class, name)

    @wraps(read)
    def reporting_read(config: Any, *arguments: Any) -> Any:
        value = read(config, *arguments)
        # W&B keeps its own records under this key.
        if arguments[:1] != ("_wandb",):
            _report_config_read()
        return value

    setattr(config_class, name, reporting_read)


@_once
def _report_config_read() -> None:
    report({}, kind="config")


@_once
def _wrap_summary(summary_class: Any) -> None:
    update = summary_class.update

    def reporting_update(summary: Any, values: Any) -> None:
        update(summary, values)
        report(values, kind="final")

    summary_class.update = reporting_update
    summary_class.__setitem__ = lambda summary, key, value: summary.update({key: value})
