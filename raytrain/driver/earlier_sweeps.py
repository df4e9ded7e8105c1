"""What a new command takes from stored sweeps: from its own output folder, and from a warm start's."""

from contextlib import suppress
from pathlib import Path

from raytrain.errors import InputError, require
from raytrain.output import logger
from raytrain.search.curve_model.warm_start import warm_start_from
from raytrain.search.space import Space
from raytrain.state.state_file import STATE_FILE, read_state
from raytrain.state.sweep_state import SweepSpec, WarmStart
from raytrain.storage.folder import Folder


def begun_in(out: str | Path | None) -> SweepSpec | None:
    """A folder that cannot be resumed is refused later, with the reason."""
    with suppress(InputError, OSError):
        return read_state(Folder(out), is_quiet=True).spec if out else None
    return None


def read_warm_start(location: str | Path | None, space: Space, begun: SweepSpec | None) -> WarmStart | None:
    """A resume keeps what it has learned, also if that folder has since changed or gone."""
    folder, kept = Folder(location) if location else None, begun.warm_start if begun else None
    if not folder or (kept and kept.folder == str(folder)):
        return kept
    try:
        if kept and not folder.has(STATE_FILE):
            logger.warning(f"{folder} holds no sweep, so the warm start stays that of {kept.folder}")
            return kept
        start = warm_start_from(read_state(folder), str(folder))
    except (InputError, OSError) as error:
        raise InputError(f"warm_start: {error}") from error
    earlier = list(dict.fromkeys(key for params in start.params for key in params))
    require(
        space.dimensions.keys() & earlier,
        f"warm_start: {folder} has swept {', '.join(earlier) or 'no key'}, and none of this space's keys",
    )
    if unknown := [key for key in space.dimensions if key not in earlier]:
        logger.info(
            f"{folder} has not swept {', '.join(unknown)}, so the warm start knows only the other keys"
        )
    return start
