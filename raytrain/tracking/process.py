"""The driver's end of the process that holds W&B's client."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# These variables of an enclosing W&B run or agent are dropped, since they would put every trial in its run.
_NOT_INHERITED = ("WANDB_SERVICE", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_LAUNCH")


class TrackingError(Exception):
    """W&B refused a request, or did not answer it."""


class ClientProcess:
    """Runs `client.py`. `defaults` are environment variables, which the user's own override."""

    def __init__(self, **defaults: str) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        self._process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("client.py"))],
            env={"WANDB_ERROR_REPORTING": "false", **defaults, **inherited},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            # Ctrl-C must not reach the client, which still has runs to finish afterwards.
            start_new_session=True,
        )

    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method of `client.Client`, and block until the client answers or is killed."""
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
        """Any thread may call this. W&B's service process ends with the client that started it."""
        self._process.kill()
        self._process.wait()

    def close(self, wait_seconds: float = 0) -> None:
        # With its input closed, the client writes out its files and ends.
        with suppress(subprocess.TimeoutExpired, OSError):
            self._process.communicate(timeout=wait_seconds)
        self.kill()
        assert self._process.stdout
        self._process.stdout.close()
