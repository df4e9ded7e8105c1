"""A checkpoint is one safetensors file, with its counters as JSON in the header."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.torch

from raytrain.errors import InputError
from raytrain.model.build import Tensors

FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    """A copy of a `TrainingState` on the CPU."""

    tensors: Tensors
    # JSON values: the counters, and what the tensors mean.
    metadata: dict[str, Any]

    def to_bytes(self) -> bytes:
        header = json.dumps({"format_version": FORMAT_VERSION, **self.metadata})
        return safetensors.torch.save(self.tensors, {"raytrain": header})

    @staticmethod
    def from_bytes(content: bytes) -> "Checkpoint":
        try:
            length = int.from_bytes(content[:8], "little")
            metadata = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["raytrain"])
            version = metadata.pop("format_version")
            # The tensors of a newer format may be unreadable, which is no damage.
            if version <= FORMAT_VERSION:
                return Checkpoint(safetensors.torch.load(content), metadata)
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"a checkpoint is damaged, or was not written by raytrain: {error}") from error
        raise InputError(f"a checkpoint has format {version}, which needs a newer raytrain")
