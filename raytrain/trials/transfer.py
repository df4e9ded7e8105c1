"""Between a runner, which deals in contents, and the messages, which carry only the names of files."""

import hashlib
import uuid

from raytrain.errors import one_line
from raytrain.messages import RefineRequest, StartRequest, TestRequest, WorkerRequest, WorkerResult
from raytrain.storage.files import FROZEN, Damaged, File, FileStore, checked, named


def files_of(request: WorkerRequest) -> list[File]:
    if isinstance(request, StartRequest) and request.checkpoint:
        return request.checkpoint.with_needs()
    if isinstance(request, RefineRequest):
        return list({part.name: part for file in request.files for part in file.with_needs()}.values())
    return request.weights.with_needs() if isinstance(request, TestRequest) else []


def load_files(request: WorkerRequest, store: FileStore) -> WorkerResult | None:
    """Fill in the contents that a request names. If that fails, gives the answer to the request."""
    try:
        for file in files_of(request):
            file.content = b"".join(checked(file.name, store.pieces(file.name)))
    except Damaged as error:
        return WorkerResult(damaged_file=str(error))
    except OSError as error:
        return WorkerResult(storage_error=one_line(error))
    return None


def drop_contents(request: WorkerRequest) -> None:
    """A runner keeps some of these files for their names."""
    for file in files_of(request):
        file.content = None


def name_files(result: WorkerResult, trial_id: str) -> None:
    """In the trial's own process, whose later files refer to earlier ones by name."""
    # With a name of its own for each write, deleting an unused file can never hit one that is written anew.
    stem = f"{trial_id}-{result.step or 'best'}-{uuid.uuid4().hex[:6]}"
    stems = f"weights/{stem}", f"weights/{stem}-0", f"weights/{stem}-all", f"checkpoints/{stem}"
    files = result.weights, result.baseline_weights, result.snapshot, result.checkpoint
    for own, file in zip(stems, files, strict=True):
        if file and (frozen := file.needs.get(FROZEN)) and not frozen.name:
            digest = hashlib.sha256(frozen.content or b"").hexdigest()[:24]
            frozen.name = named(f"{FROZEN}/{digest}", frozen.suffix, frozen.content or b"")
        if file:
            file.name = named(own, file.suffix, file.content or b"")
    for number, file in enumerate(result.figures.values()):
        file.name = named(f"figures/{stem}-{number}", ".png", file.content or b"")


def unstored_files(result: WorkerResult) -> list[File]:
    parts = (part for file in result.files() for part in file.with_needs())
    return list({part.name: part for part in parts if part.content is not None}.values())


def store_files(result: WorkerResult, store: FileStore) -> WorkerResult:
    """Write a result's named files. Gives the result to send."""
    try:
        for file in unstored_files(result):
            if not (file.name.startswith(f"{FROZEN}/") and store.has(file.name)):
                store.write(file.name, file.content or b"")
            file.content = None
    except OSError as error:
        return WorkerResult(storage_error=one_line(error))
    return result
