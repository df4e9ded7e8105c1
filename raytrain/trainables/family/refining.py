"""Scoring averages of many lengths, rebuilt from a trial's snapshots."""

import numpy as np

from raytrain.config.schema import Config, EmaConfig
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.messages import RefineRequest, WorkerResult
from raytrain.model.build import dump_tensors, dump_weights, load_weights
from raytrain.model.family import Family
from raytrain.model.scoring import score
from raytrain.model.splits import Splits
from raytrain.state.findings import ScoredAverage
from raytrain.state.trial import finite_or_none, set_name
from raytrain.storage.files import File
from raytrain.training import snapshots
from raytrain.training.posthoc import POWER_PREFIX

_DECAYS = 8
# The warm-up holds every decay to a width of 0.09, so longer averages go by their width.
_WIDTHS = (0.1, 0.13, 0.17, 0.22)
_SHORTEST, _LONGEST = 0.003, 0.1


def refine(
    request: RefineRequest, config: Config, family: Family, data: Splits, result: WorkerResult
) -> None:
    """`result` gets every score, and the best weights if they stand better than the request asks."""
    ema, files = BatchSchedule(config, data["train"]).ema, {file.name: file for file in request.files}
    history = snapshots.History(
        config, ema, request.snapshots, lambda kept: snapshots.from_file(files[kept.file])
    )
    to_beat, result.found = request.to_beat, []
    for name in dict.fromkeys([*history.tracked, *_candidates(ema, request.snapshots[-1].updates)]):
        average = history.average(name)
        load_weights(family, [dump_tensors(average.tensors)], f"the average {name}")
        metrics = finite_or_none(score(family, data["val"]))
        result.found.append(ScoredAverage(name, average.width, average.residual, metrics))
        if (rank_key := request.objective.rank_key(metrics)) < to_beat:
            to_beat, result.weights = rank_key, File(dump_weights(family))


def _candidates(ema: EmaConfig, updates: int) -> list[str]:
    spans = np.geomspace(_SHORTEST, _LONGEST, _DECAYS) * updates / ema.every_steps
    decays = [round(1 - float(f"{1 / span:.2g}"), 12) for span in spans if span >= 2]
    return [*map(set_name, decays), *(f"{POWER_PREFIX}{width}" for width in _WIDTHS)]
