"""Stop some trials of a sweep, which keep their scores, or interrupt it as Ctrl-C does."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from raytrain.command_line import Parser
from raytrain.errors import require
from raytrain.output import show


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser("stop", __doc__)
    parser.add_argument("out", metavar="OUT", help="the --out of `tune` or `train`")
    parser.add_argument(
        "trials", nargs="*", default=[], metavar="TRIAL", help="such as t003; default: the whole sweep"
    )
    return parser.run(_stop, arguments)


def _stop(options: Namespace) -> None:
    from raytrain.reporting.overview import headline, resume_lines, waiting_text
    from raytrain.reporting.status import current_state
    from raytrain.storage.folder import Folder
    from raytrain.storage.requests import SteeringRequest, ask, interrupt

    folder, names = Folder(options.out), list(dict.fromkeys(options.trials))
    if not names:
        was_running, state = interrupt(folder), current_state(folder)
        note = [] if was_running else ["Nothing is running there."]
        return show(*note, headline(state), *resume_lines(state))
    state = current_state(folder)
    require(state.spec.is_sweep, f"{folder} is a single run: to interrupt it, name no trial")
    known = [trial.id for trial in state.trials + state.seed_runs]
    hint = f"the trials so far are t000 to {state.trials[-1].id}" if state.trials else "there is none yet"
    for name in names:
        require(name in known, f"there is no trial '{name}': {hint}")
    named, answer = state.with_seed_runs(names), None
    # An audit could still reopen a trial that the scheduler has stopped.
    if any(trial.status in ("running", "stopped") and trial.id not in state.stopped for trial in named):
        answer = ask(folder, SteeringRequest(stop=names, sweep_id=state.id))
    if not answer and any(trial.status == "running" for trial in named):
        answer = waiting_text(current_state(folder))
    show(
        answer or "\n".join(f"{trial.id} had already {trial.status}" for trial in named if trial.id in names)
    )


if __name__ == "__main__":
    sys.exit(main())
