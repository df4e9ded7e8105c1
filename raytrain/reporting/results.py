"""`raytrain.results`: a sweep's tables and summary, for a program or a notebook."""

import html
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.errors import require
from raytrain.reporting import tables
from raytrain.reporting.overview import best_summary, best_text, headline
from raytrain.reporting.status import HEARTBEAT_SECONDS, current_state
from raytrain.state.sweep_state import SweepState
from raytrain.storage.folder import Folder
from raytrain.storage.trial_logs import TrialLogs

if TYPE_CHECKING:
    from pandas import DataFrame

# The report's links to its own parts would otherwise lead to the notebook's address.
_OWN_BASE = '<head><base href="about:srcdoc">'
# The sandbox keeps the report away from the notebook's server, and from its cookies.
_FRAME = '<iframe sandbox="allow-scripts" style="width: 100%; height: 700px; border: 0" title="The report"'


def results(out: str | Path) -> "Results":
    """The results of `tune` or `train` as they are now, from its `--out`. It may still be running.

    Nothing is written. Raises `ValueError` if the folder or the URI holds no sweep.
    """
    require(isinstance(out, str | Path), f"results needs a folder or a URI, got {out!r:.60}")
    folder = Folder(out)
    return Results(current_state(folder), folder)


class Results:
    """All of it comes from one save, so the tables and the summary agree. It does not follow the sweep."""

    def __init__(self, state: SweepState, folder: Folder) -> None:
        self._state, self._folder = state, folder
        # This is the winner's `summary.json`, or None while there is no winner.
        self.summary: dict[str, Any] | None = best_summary(state, folder)

    @cached_property
    def trials(self) -> "DataFrame":
        """A row per trial, with each metric of its scored evaluation as `val.METRIC`."""
        return tables.trials_table(self._state, with_all_metrics=True).to_pandas()

    @cached_property
    def history(self) -> "DataFrame":
        """A row per trial, evaluation and weight set."""
        return tables.history_table(self._state).to_pandas()

    @cached_property
    def training(self) -> "DataFrame":
        """A row per trial and interval of training steps."""
        return tables.training_table(self._state).to_pandas()

    def __repr__(self) -> str:
        return f"<Results of {self._folder}: {headline(self._state)} {best_text(self._state)}>"

    def _repr_html_(self) -> str:
        # These imports load SciPy and Jinja, which the tables do without.
        from raytrain.reporting.advice.rules import advise
        from raytrain.reporting.html.page import render
        from raytrain.reporting.lessons import lessons_of
        from raytrain.reporting.verdict import verdict

        state, folder, lessons = self._state, self._folder, lessons_of(self._state)
        lines = "<br>".join(map(html.escape, [headline(state), *verdict(state, lessons)]))
        advice = [] if state.status == "running" else advise(state, lessons)
        page = render(state, folder, TrialLogs(folder), HEARTBEAT_SECONDS, lessons, advice, None).decode()
        return (
            f'<p>{lines}</p>{_FRAME} srcdoc="{html.escape(page.replace("<head>", _OWN_BASE, 1))}"></iframe>'
        )
