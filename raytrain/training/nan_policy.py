"""What `nan.policy` does when a loss, a gradient or the objective is not finite."""

from raytrain.formatting import counted
from raytrain.model.members import method_of
from raytrain.training.setup import Setup


class Diverged(Exception):
    """Training is not finite, and the NaN policy has no reset left."""


def apply_nan_policy(setup: Setup, cause: str) -> None:
    """`cause` names what is not finite: the loss, the gradient or the objective."""
    setup.step.verify()
    counters, nan = setup.state.counters, setup.config.nan
    # Skipping changes no weight, so the same evaluation would follow.
    is_futile = nan.policy == "skip" and cause == "objective"
    if nan.policy == "stop" or is_futile or len(counters.reset_steps) >= nan.max_resets:
        after = f" after {counted(len(counters.reset_steps), 'reset')}" if counters.reset_steps else ""
        if cause == "gradient" and method_of(setup.state.family, "loss_counts"):
            after += ". If a term divides by a count that can be 0, clamp that to 1"
        raise Diverged(f"the {cause} is not finite at step {counters.step}{after}")
    counters.reset_steps.append(counters.step)
    if nan.policy == "skip":
        return
    counters.terms, counters.logged = {}, {}
    setup.step.forget()
    if nan.policy == "rollback":
        setup.state.roll_back()
    else:
        setup.reinitialise()
