"""Several sweeps compared: which found the best, and whether their scores can be compared at all."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, combinations
from typing import Any

from raytrain.config.trees import flatten, within
from raytrain.formatting import counted, duration, number, setting, settings
from raytrain.reporting.equal_training import all_axes
from raytrain.reporting.recommendation import recommendation
from raytrain.reporting.tables import swept_values
from raytrain.state.spec import Axis
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial
from raytrain.storage.hashes import is_same_digest

# Sweeps are keyed by the names that the page shows.
Sweeps = Mapping[str, SweepState]
# A row has a label, and a cell for each sweep.
Row = tuple[str, list[str]]


def names_of(locations: list[str]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [location.partition("?")[0].rstrip("/").split("/") for location in locations]
    for depth in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(path[-depth:]) for path in paths])) == len(paths):
            return names
    return locations


def goal_of(state: SweepState) -> str:
    return str(replace(state.spec.objective, constraints=[]))


def findings(sweeps: Sweeps) -> list[str]:
    """The first line says which sweep found the best."""
    states, winners = list(sweeps.values()), {name: state.winner() for name, state in sweeps.items()}
    notes = [f"{name} is not finished." for name, state in sweeps.items() if state.status != "finished"]
    notes += [f"{name} has no winner." for name, winner in winners.items() if not winner]
    if len(set(map(goal_of, states))) > 1:
        return ["These sweeps have different objectives, so none is ranked.", *notes]
    fingerprints = {state.spec.data_fingerprint for state in states} - {""}
    if not all(is_same_digest(*pair) for pair in combinations(fingerprints, 2)):
        return ["These sweeps were scored on different data, so none is ranked.", *notes]
    objective = states[0].spec.objective
    scores = {name: winner.best.objective for name, winner in winners.items() if winner and winner.best}
    if len(scores) < 2:
        return ["Fewer than two of these sweeps have a winner, so none is ranked.", *notes]
    first, second = sorted(scores, key=lambda name: objective.cost(scores[name]))[:2]
    if gap := abs(scores[first] - scores[second]):
        share = f" ({abs(gap / scores[second]):.1%})" if scores[second] else ""
        lines = [f"{first} found the best {objective.metric}, {number(scores[first])}."]
        lines.append(
            f"That is {number(gap, 3)}{share} ahead of {second}. Both are the best of many, so luck counts."
        )
    else:
        lines = [f"{first} and {second} found the same {objective.metric}, {number(scores[first])}."]
    if objective.others:
        notes.append(f"This ranks them by {objective.metric} alone. The table has the other objectives.")
    if len({state.spec.objective.limits for state in states}) > 1:
        notes.append("Their winners had to meet different constraints.")
    if len({(state.spec.objective.score, state.spec.averaged) for state in states}) > 1:
        notes.append("They score a trial in different ways, since --score or --average-over differs.")
    if len({(s.spec.code_digest, str(s.spec.file_digests), s.spec.config.get("family")) for s in states}) > 1:
        notes.append("They ran different code, so check that the metric means the same in each.")
    return lines + notes


def results(sweeps: Sweeps) -> list[Row]:
    def of_winner(cell: Callable[[SweepState, Trial], Any]) -> Callable[[SweepState], Any]:
        return lambda state: cell(state, winner) if (winner := state.winner()) else None

    cells: dict[str, Callable[[SweepState], Any]] = {
        "objective": lambda state: str(state.spec.objective),
        "winner": of_winner(lambda _, winner: winner.id),
        "its score": of_winner(lambda _, winner: winner.best and winner.best.objective),
        **{f"its {name}": of_winner(partial(_metric, name)) for name in _further_metrics(sweeps)},
        "found after": of_winner(_found_after),
        "on the test split": of_winner(_test_score),
        "on fresh seeds": _fresh_seeds,
        "the baseline's score": lambda state: (own := state.baseline_best()) and own.objective,
        "status": lambda state: state.status.replace("_", " "),
        "trials": _trial_count,
        "wall time": lambda state: duration(state.wall_seconds),
        "worker time": lambda state: duration(sum(t.worker_seconds for t in state.trials + state.seed_runs)),
        "recommendation": of_winner(_advice),
    }
    rows = [(label, [cell(state) for state in sweeps.values()]) for label, cell in cells.items()]
    return [(label, list(map(number, row))) for label, row in rows if any(cell is not None for cell in row)]


def _further_metrics(sweeps: Sweeps) -> list[str]:
    return list(dict.fromkeys(name for state in sweeps.values() for name in state.spec.objective.metrics[1:]))


def _metric(name: str, state: SweepState, winner: Trial) -> float | None:
    return winner.best.metrics.get(name) if winner.best else None


def _trial_count(state: SweepState) -> str:
    full = f", {len(state.at_size())} at full size" if state.spec.proxies else ""
    return f"{len(state.trials)}{full}"


def _found_after(state: SweepState, winner: Trial) -> str:
    return f"{duration(scored_after(state)[winner.id])} of worker time"


def scored_after(state: SweepState) -> dict[str, float]:
    """The worker time that the whole sweep had spent when each trial got its last score, in that order.

    Trials pause and overlap, so the time is dealt out along the events, evenly over each trial's results.
    """
    results = [name for event, name in state.events if event in ("result", "last result", "end")]
    counts = Counter(results)
    results += [trial.id for trial in state.trials if trial.id not in counts]
    seconds = {trial.id: trial.worker_seconds / (counts[trial.id] or 1) for trial in state.trials}
    times = dict(zip(results, accumulate(seconds[name] for name in results), strict=True))
    return dict(sorted(times.items(), key=lambda item: item[1]))


def _test_score(state: SweepState, winner: Trial) -> float | None:
    result = state.test_result_of(winner)
    return result.test.get(state.spec.objective.metric) if result and result.test else None


def _fresh_seeds(state: SweepState) -> str | None:
    if not (found := state.confirmation) or (chosen := found.chosen_contender).mean is None:
        return None
    return f"{number(chosen.mean)} ± {number(chosen.deviation, 2)} ({counted(len(found.seeds), 'seed')})"


def _advice(state: SweepState, winner: Trial) -> str | None:
    """The recommendation loses its command here, since the sweep's own report has that."""
    if not state.spec.is_sweep:
        return None
    return recommendation(state, winner).removeprefix("Recommendation: ").partition(" To find out")[0]


def winning_values(sweeps: Sweeps) -> list[Row]:
    """Every swept key gets a row. A sweep that did not sweep the key shows its config's value."""
    keys = dict.fromkeys(key for state in sweeps.values() for key in all_axes(state))
    values = [
        flatten(state.config_of(winner.best_segment)) | swept_values(state, winner)
        if (winner := state.winner())
        else {}
        for state in sweeps.values()
    ]
    return [(key, [setting(each.get(key)) for each in values]) for key in keys]


def differences(sweeps: Sweeps) -> list[Row]:
    described = [
        {key: value for key, value in flatten(state.spec.config).items() if not within(key, "objective")}
        | (state.spec.script.described() if state.spec.script else {})
        | {key: _swept(axis) for key, axis in all_axes(state).items()}
        | _arguments(state)
        for state in sweeps.values()
    ]
    rows = [
        (key, [each.get(key) for each in described]) for key in dict.fromkeys(k for d in described for k in d)
    ]
    return [
        (key, [setting(cell, 8) for cell in row]) for key, row in rows if any(cell != row[0] for cell in row)
    ]


def _swept(axis: Axis) -> str:
    conditions = (
        f"; only if {key} is {' or '.join(map(setting, each))}" for key, each in axis.only_if.items()
    )
    return f"swept: {axis.text}{''.join(conditions)}"


def _arguments(state: SweepState) -> dict[str, Any]:
    """All else that can make two sweeps end differently."""
    spec = state.spec
    files = f"{spec.code_digest}{spec.file_digests}{spec.start_digest}"
    return {
        "the objective": str(spec.objective),
        "the score": spec.objective.score,
        "averaged over": spec.averaged or None,
        "the code and its files": f"checksum {zlib.crc32(files.encode()):08x}",
        "the data": f"fingerprint {spec.data_fingerprint[:12]}" if spec.data_fingerprint else None,
        "the search": spec.search,
        "the scheduler": spec.scheduler,
        "the proxies": "; ".join(map(settings, spec.proxies)) or None,
        "the warm start": spec.warm_start and spec.warm_start.folder,
        "the baseline": settings(state.baseline.segments[0].params) or "trained" if state.baseline else None,
        "the target": spec.target,
        "the time budget": spec.budget_seconds and duration(spec.budget_seconds),
        "trials": _trial_count(state)
        + (f" of {state.planned_trials} planned" if len(state.trials) < state.planned_trials else ""),
        "audited trials": len(state.audited),
        "fresh seeds": len(state.confirmation.seeds) if state.confirmation else 0,
    }
