"""Data that a script fetches on its first run. Each trial would fetch it again, so it joins the snapshot."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from stat import S_ISREG
from typing import Any

from filelock import FileLock

from raytrain.output import logger
from raytrain.storage.folder import in_pieces
from raytrain.trainables.script.mirror import Mirrors, Stamp
from raytrain.trainables.script.project import Project
from raytrain.trainables.script.snapshot import MOST_BYTES, MOST_ENTRIES

# Only folders of these names are considered, since a script may refuse to write to a folder that exists.
_NAMES = {"data", ".data", "dataset", "datasets", "download", "downloads"}


def share_downloads(
    project: Project, root: Path, made: dict[str, Stamp], values: dict[str, Any], swept: Collection[str]
) -> None:
    """`made` is what is new in the mirror at `root`.

    A path is taken for data once trials have made the same there, although every swept key has varied.
    """
    base, within = project.base, f"{project.folder.relative_to(project.folder.anchor)}/"
    for name in made:
        path = PurePosixPath(name)
        if str(path.parent) in made or not _NAMES & set(name.lower().removeprefix(within.lower()).split("/")):
            continue
        inner = {each: made[each] for each in sorted(made) if f"{each}/".startswith(f"{name}/")}
        with FileLock(base / "downloads.lock"):
            file = base / f"download-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}"
            seen = json.loads(file.read_text()) if file.exists() else {}
            if not seen.get("is_settled") and _agrees(seen, _digest(root, inner), values, swept):
                _share(base, root, name, inner.values(), name.removeprefix(within))
            file.write_text(json.dumps(seen))


def _agrees(seen: dict[str, Any], digest: str, values: dict[str, Any], swept: Collection[str]) -> bool:
    """Adds this trial to what has been seen. Gives True if that proves the path to be the same for all."""
    is_same, first = seen.setdefault("digest", digest) == digest, seen.setdefault("values", values)
    varied = {*seen.get("varied", []), *(key for key in first | values if first.get(key) != values.get(key))}
    is_proven = is_same and bool(varied) and varied >= set(swept)
    seen |= {"varied": sorted(varied), "is_settled": is_proven or not is_same}
    return is_proven


def _digest(root: Path, stamps: dict[str, Stamp]) -> str:
    digest = hashlib.sha256()
    for name, stamp in stamps.items():
        digest.update(repr((name, stamp.size, stamp.target)).encode())
        for piece in in_pieces(root / name) if S_ISREG(stamp.mode) else ():
            digest.update(piece)
    return digest.hexdigest()


def _share(base: Path, root: Path, name: str, stamps: Collection[Stamp], shown: str) -> None:
    if len(stamps) > MOST_ENTRIES or sum(stamp.size for stamp in stamps) > MOST_BYTES:
        logger.warning(
            f"each trial makes the same {shown}, and keeps it. To make it once, add --shared {shown}"
        )
    else:
        Mirrors(base).add(name, root / name)
