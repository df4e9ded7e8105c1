"""A checkpoint is a safetensors file, with its counters as JSON in the header.

It leaves out what another file of the sweep holds: frozen tensors, and the state that a rollback returns to.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import safetensors

from raytrain.errors import InputError
from raytrain.model import tensor_files
from raytrain.model.tensor_files import Tensors
from raytrain.state.migrations import migrate_checkpoint
from raytrain.storage.files import FROZEN, GOOD, File
from raytrain.training.state_encoding import encode

FORMAT_VERSION = 2
# These prefixes mark the tensors of the rollback's state, and those that no optimizer changes.
GOOD_PREFIX, UNTRAINED_PREFIX = "good/", "weights/other/"


@dataclass
class Checkpoint:
    """A copy of a `TrainingState` on the CPU."""

    tensors: Tensors
    # The metadata are JSON values that hold the counters and say what the tensors mean.
    metadata: dict[str, Any]
    # A checkpoint that was read keeps its file and its frozen tensors, so that they are not stored again.
    source: File | None = None
    frozen: Tensors = field(default_factory=dict)

    @staticmethod
    def from_file(file: File) -> "Checkpoint":
        """The whole state, from a file and those that it needs."""
        frozen = tensor_files.from_bytes(file.needs[FROZEN].content or b"") if FROZEN in file.needs else {}

        def whole(part: File) -> Checkpoint:
            own = Checkpoint.from_bytes(part.content or b"")
            own.tensors |= {UNTRAINED_PREFIX + name: frozen[name] for name in own.metadata.pop(FROZEN, [])}
            return own

        state = whole(file)
        if good := file.needs.get(GOOD):
            earlier = whole(good)
            state.tensors |= {GOOD_PREFIX + name: tensor for name, tensor in earlier.tensors.items()}
            state.metadata["good_optimizers"] = earlier.metadata["optimizers"]
        return Checkpoint(state.tensors, state.metadata, file, frozen)

    def to_bytes(self) -> bytes:
        header = json.dumps({"format_version": FORMAT_VERSION, **self.metadata})
        return tensor_files.to_bytes(self.tensors, {"raytrain": header})

    @staticmethod
    def from_bytes(content: bytes) -> "Checkpoint":
        try:
            length = int.from_bytes(content[:8], "little")
            metadata = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["raytrain"])
            version = metadata.pop("format_version")
            # The tensors of a newer format may be unreadable, which is no damage.
            if version <= FORMAT_VERSION:
                tensors = tensor_files.from_bytes(content)
                migrate_checkpoint(version, metadata, tensors, encode)
                return Checkpoint(tensors, metadata)
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"a checkpoint is damaged, or was not written by raytrain: {error}") from error
        raise InputError(f"a checkpoint has format {version}, which needs a newer raytrain")
