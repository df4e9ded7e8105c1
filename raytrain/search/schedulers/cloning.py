"""The settings of a trial that becomes a clone of another."""

import random
from dataclasses import replace

from raytrain.config.schema import CHANGES
from raytrain.errors import Failure
from raytrain.output import logger
from raytrain.search.space import Params, Space
from raytrain.state.trial import ConfigSegment, Evaluation, Trial

_RESAMPLE_ODDS = 0.25
# A mutation moves a value by this share of its range, on the range's own scale.
_MUTATION_SHARE = 0.1


def mutate(space: Space, params: Params) -> Params:
    """A parent's values, each drawn anew or moved a little. None leaves its range."""
    units = []
    for key, position in space.positions(params).items():
        points = space.dimensions[key].points()
        if position is None or random.random() < _RESAMPLE_ODDS:
            units.append(random.random())
        else:
            move = max(_MUTATION_SHARE, 1 / len(points) if points else 0)
            units.append(min(max(position + random.choice([-move, move]), 0), 1))
    return space.at(units)


def cloned_segment(space: Space, parent: Trial, source: Evaluation, mutated: Params) -> ConfigSegment:
    """The new values join the parent's `train.changes`, so `train` can replay the lineage."""
    inherited = parent.segments[source.segment]
    params, changes = inherited.params, list(inherited.values.get(CHANGES, []))
    try:
        # Resolved alike, the two differ only in what the mutation has done, even if the space was edited.
        before, after = (space.segment(values, inherited.draw or 0) for values in (params, params | mutated))
    except Exception as error:
        logger.warning(f"a mutation of {parent.id} is invalid and is left out: {Failure.of(error).message}")
    else:
        own = space.trainable.baseline
        old, new, params = own | before.values, own | after.values, after.params
        if values := {key: value for key, value in new.items() if value != old.get(key)}:
            changes.append({"step": source.step, "values": values})
    values = inherited.values | {CHANGES: changes}
    return replace(inherited, params=params, values=values, step=source.step, parent_trial=parent.id)
