"""The settings of a trial that becomes a clone of another."""

import random

from raytrain.config.trees import flatten
from raytrain.config.typed import plain
from raytrain.errors import Failure
from raytrain.results.progress import say
from raytrain.results.record import Phase, Trial
from raytrain.search.space import Params, Space
from raytrain.training.orders import Evaluation

_RESAMPLE_ODDS = 0.25
# A mutation moves a value by this share of its range, on the range's own scale.
_MUTATION_SHARE = 0.1


def mutate(space: Space, params: Params) -> Params:
    """A donor's values, each drawn anew or moved a little. None leaves its range."""
    units = []
    for key, dimension in space.dimensions.items():
        position, points = dimension.position(params.get(key)), dimension.points()
        if position is None or random.random() < _RESAMPLE_ODDS:
            units.append(random.random())
        else:
            move = max(_MUTATION_SHARE, 1 / len(points) if points else 0)
            units.append(min(max(position + random.choice([-move, move]), 0), 1))
    return space.at(units)


def cloned_phase(space: Space, donor: Trial, source: Evaluation, mutated: Params) -> Phase:
    """The new values join the donor's `train.changes`, so `train` can replay the lineage."""
    inherited = donor.phases[source.phase]
    params, changes = inherited.params, list(inherited.values.get("train.changes", []))
    try:
        # Resolved alike, the two differ only in what the mutation has done, even if the space was edited.
        before, after = (space.phase(values, inherited.draw or 0) for values in (params, params | mutated))
    except Exception as error:
        say(f"Warning: a mutation of {donor.id} is invalid and is left out: {Failure.of(error).message}")
    else:
        own = flatten(plain(space.config))
        old, new, params = own | before.values, own | after.values, after.params
        if values := {key: value for key, value in new.items() if value != old.get(key)}:
            changes.append({"step": source.step, "values": values})
    return Phase(params, inherited.values | {"train.changes": changes}, source.step, donor.id, inherited.draw)
