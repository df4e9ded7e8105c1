"""The settings that a user wants tried first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.config.trees import flatten, value_at, within
from raytrain.errors import InputError, require, suggest
from raytrain.output import logger
from raytrain.search.space import Space
from raytrain.state.trial import ConfigSegment


def initial_segments(space: Space, points: Sequence[Mapping[str, Any]]) -> list[ConfigSegment]:
    segments = []
    for index, point in enumerate(points):
        try:
            segments.append(segment_at(space, point))
        except InputError as error:
            raise InputError(f"initial[{index}]: {error}") from error
        for key, value in _named(space, point).items():
            if space.dimensions[key].position(value) is None:
                logger.warning(f"initial[{index}] has {key}={value}, which lies outside the space")
    return segments


def segment_at(space: Space, point: Mapping[str, Any]) -> ConfigSegment:
    """A key that the point leaves out has the baseline's value, or else the middle of its range."""
    defaults, named = space.at([0.5] * len(space.dimensions)), _named(space, point)
    if space.trainable.has_baseline:
        own = {key: space.trainable.value_of(key, {}) for key in space.dimensions}
        defaults |= {key: v for key, v in own.items() if v is not None or not space.trainable.is_script}
    segment = space.segment(defaults | named)
    for key in named:
        require(key in segment.params, f"only_if turns {key} off here: also give the keys that it needs")
    return replace(segment, draw=None)


def _named(space: Space, point: Mapping[str, Any]) -> dict[str, Any]:
    given = flatten(point)
    if space.decays:
        # Every trial tracks them all.
        given.pop(DECAY, None)
    for key in given:
        require(within(key, *space.dimensions), f"'{key}' is not swept: {suggest(key, space.dimensions)}")
    return {key: value_at(given, key) for key in space.dimensions if any(within(leaf, key) for leaf in given)}
