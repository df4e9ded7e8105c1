"""Checking a sweep's proxies before anything is trained."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from raytrain.config.trees import flatten, within
from raytrain.config.typed import is_number
from raytrain.errors import InputError, RunError, require
from raytrain.output import logger
from raytrain.search.dimensions import is_swept
from raytrain.search.schedulers.asha import EarlyTerminate
from raytrain.search.schedulers.registry import FORECAST
from raytrain.search.searchers.registry import GP
from raytrain.search.space import Space, entries
from raytrain.state.spec import proxy_name
from raytrain.trainables.protocol import Values

_WITHOUT = "or leave the proxies out with --no-proxies"


def check_listing(proxies: Any) -> None:
    example = '[{"model.width": 32}]'
    is_list = isinstance(proxies, Sequence) and all(isinstance(each, Mapping) for each in proxies)
    require(is_list, f"proxies must be a list of dicts, such as {example}, got {proxies!r:.60}")
    for proxy in proxies:
        require(entries(proxy), f"a proxy is empty: give the values that make it cheaper, as in {example}")
        for key, value in entries(proxy).items():
            require(not is_swept(value), f"a proxy needs one plain value for {key}, and cannot sweep it")


def check_keys(
    proxies: Sequence[Mapping[str, Any]], swept: Collection[str], averaged: Collection[str]
) -> None:
    for key, value in (item for proxy in proxies for item in flatten(proxy).items()):
        require(key != "seed", "a proxy cannot set seed, which makes no training cheaper")
        for other in [*swept, *averaged]:
            # A list would replace its swept element, whereas Hydra takes a group beside one of its keys.
            overlaps = within(other, key) if isinstance(value, list | tuple) else key == other
            require(
                not overlaps,
                f"a proxy sets {key}, but {other} is {'swept' if other in swept else 'averaged over'}. "
                f"Give the full size one value, as with {other}=VALUE, or take the key out of the proxy",
            )


def check_proxies(space: Space, search: Any, scheduler: Any, overrides: Values) -> None:
    """`scheduler` is None for the default."""
    if not space.proxies:
        return
    require(space.dimensions, f"proxies need a key to search: sweep one, {_WITHOUT}")
    require(
        search == GP,
        f"only the search {GP} learns from proxies: use --search {GP}, {_WITHOUT}",
    )
    require(
        scheduler in (None, FORECAST, "asha", "fifo") or isinstance(scheduler, EarlyTerminate),
        "with proxies, each size is scheduled apart and gets its trials one by one, which Tune's schedulers "
        f"and those that clone cannot do: use --scheduler {FORECAST}, asha or fifo, {_WITHOUT}",
    )
    trainable = space.trainable
    seen = {"the full size": trainable.resolve({})}
    for proxy in space.proxies:
        with naming(proxy):
            for key in proxy:
                require(
                    not within(key, *trainable.fixed_keys), f"{key} is the same for all trials of a sweep"
                )
            resolved = trainable.resolve(proxy)
        twin = next((name for name, values in seen.items() if values == resolved), None)
        require(not twin, f"{proxy_name(proxy)} is the same as {twin}: change it, {_WITHOUT}")
        for key, own in flatten(overrides).items():
            if is_number(own) and is_number(proxy.get(key)) and own < proxy[key]:
                logger.warning(
                    f"{key}={own} holds only at full size, so {proxy_name(proxy)} may cost more than that. "
                    f"Give a cheaper --proxy, {_WITHOUT}"
                )
        seen[f"an earlier one, {proxy_name(proxy)}"] = resolved


@contextmanager
def naming(proxy: Values) -> Iterator[None]:
    """An error says which proxy it is about."""
    try:
        yield
    except RunError as error:
        raise RunError(f"{proxy_name(proxy)}: {error}") from error
    except InputError as error:
        raise InputError(f"{proxy_name(proxy)}: {error}") from error
