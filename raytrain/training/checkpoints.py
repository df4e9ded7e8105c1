"""A checkpoint is one safetensors file, with its counters as JSON in the header."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.torch

from raytrain.errors import require
from raytrain.training.weights import Tensors

FORMAT_VERSION = 1


class DamagedCheckpoint(Exception):
    pass


@dataclass
class Checkpoint:
    tensors: Tensors
    facts: dict[str, Any]

    def to_bytes(self) -> bytes:
        header = json.dumps({"format_version": FORMAT_VERSION, **self.facts})
        return safetensors.torch.save(self.tensors, {"raytrain": header})

    @staticmethod
    def from_bytes(content: bytes) -> "Checkpoint":
        try:
            tensors = safetensors.torch.load(content)
            length = int.from_bytes(content[:8], "little")
            facts = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["raytrain"])
        except (safetensors.SafetensorError, ValueError, KeyError) as error:
            raise DamagedCheckpoint(str(error)) from error
        version = facts.pop("format_version")
        require(version <= FORMAT_VERSION, f"a checkpoint has format {version}, which needs a newer raytrain")
        return Checkpoint(tensors, facts)
