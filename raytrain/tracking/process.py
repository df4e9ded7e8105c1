"""The driver's end of the process that holds W&B's client."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# Inherited from an enclosing W&B run or agent, these would put every trial into that one's run.
_FOREIGN = ("WANDB_SERVICE", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_LAUNCH")


class TrackingError(Exception):
    """W&B refused a request, or did not answer it."""


class ClientProcess:
    """Runs `client.py`. `defaults` are environment variables, for where the user has not set them."""

    def __init__(self, **defaults: str) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in _FOREIGN}
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("client.py"))],
            env={"WANDB_ERROR_REPORTING": "false", **defaults, **inherited},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            # Out of reach of Ctrl-C, after which there are still runs to finish.
            start_new_session=True,
        )

    def call(self, method: str, **arguments: Any) -> Any:
        """A method of `client.Client`. Blocks until it answers or is killed."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        try:
            print(json.dumps([method, arguments]), file=requests, flush=True)
            answer = json.loads(answers.readline())
        except (OSError, ValueError) as error:
            raise TrackingError("its client has ended; check that `import wandb` works") from error
        if "error" in answer:
            raise TrackingError(answer["error"])
        return answer["value"]

    def kill(self) -> None:
        """Safe from any thread. The service that W&B's client starts ends with its parent."""
        self._process.kill()
        self._process.wait()

    def close(self, wait_seconds: float = 0) -> None:
        # With its input closed, the client writes out its files and ends.
        with suppress(subprocess.TimeoutExpired, OSError):
            self._process.communicate(timeout=wait_seconds)
        self.kill()
        assert self._process.stdout
        self._process.stdout.close()
