"""A sweep's strategy on made-up learning curves: real schedulers and searchers, and no training."""

import json
import math

from raytrain import Sweep
from raytrain.config.typed import build
from raytrain.errors import Failure
from raytrain.results.record import Record
from raytrain.search.preparing import prepare
from raytrain.training.orders import Evaluation
from tests.support.running import TOY


def bowl(params, number):
    """Best at a rate of 0.03, and falling with each evaluation."""
    return math.log10(params["optim.lr"] / 0.03) ** 2 + 1 / number


def job_for(space, overrides=None, **sweep):
    return prepare(Sweep(TOY, space, **sweep)._request, overrides or {})


def reopened(record, job):
    """The record as another process would read it, under the job's setup."""
    stored = build(Record, json.loads(record.to_json()))
    stored.setup = job.setup
    return stored


def play(job, curve=bowl, record=None, slots=1, evaluations=math.inf):
    """Run until the sweep ends, or for so many evaluations. A curve that gives NaN diverges."""
    record = record or Record("test", job.setup)
    agenda, plan = job.agenda(record), job.inspection.plan
    training = {}
    while agenda.remaining() and evaluations:
        while len(training) < slots and (trial := agenda.next_trial(training)):
            training[trial.id] = trial
        if not training:
            break
        trial = training.pop(next(iter(training)))
        if trial.status != "running":
            continue
        trial.step, trial.total_steps = trial.step + plan.eval_every_steps, plan.total_steps
        number, evaluations = trial.step // plan.eval_every_steps, evaluations - 1
        value = curve(trial.phases[-1].params, number)
        if math.isnan(value):
            agenda.end(trial, "diverged", Failure("not finite"))
            continue
        scores, phase = {"raw": {"mse": value}}, len(trial.phases) - 1
        trial.evaluations.append(
            Evaluation(trial.step, number, scores, "raw", value, {}, phase, float(number))
        )
        cost = record.setup.objective.cost
        trial.best_index = min(
            range(len(trial.evaluations)), key=lambda n: cost(trial.evaluations[n].objective)
        )
        agenda.evaluated(trial)
        if agenda.may_train(trial):
            training[trial.id] = trial
    return record


def fates(record):
    return [(trial.id, trial.status, trial.step, trial.phases) for trial in record.trials]
