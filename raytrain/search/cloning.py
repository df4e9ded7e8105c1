"""The settings of a trial that becomes a clone of another."""

from raytrain.config.trees import flatten
from raytrain.config.typed import plain
from raytrain.errors import Failure
from raytrain.results.progress import say
from raytrain.results.record import Phase, Trial
from raytrain.search.space import Params, Space
from raytrain.training.orders import Evaluation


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
