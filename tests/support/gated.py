"""The toy as a user's own family with a helper module beside it. A test can hold its trials in mid-run."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from toy import Toy, ToyConfig

# Two evaluations, and so two checkpoints, after a worker has taken a trial up.
HELD_AT_CALL = 10


@dataclass
class GatedConfig(ToyConfig):
    # While this folder holds `closed`, a worker leaves its process id there, and waits until that is removed.
    gate: str | None = None
    trouble: Literal["none", "raise", "crash"] = "none"


class Gated(Toy):
    Config = GatedConfig

    def forward(self, batch):
        settings = self.settings
        if settings.trouble != "none":
            setattr(settings, f"{settings.trouble}_at", 3)
        if self.training and self.calls + 1 == HELD_AT_CALL and Path(settings.gate or "", "closed").exists():
            ticket = Path(settings.gate, str(os.getpid()))
            ticket.touch()
            while ticket.exists():
                time.sleep(0.1)
        return super().forward(batch)
