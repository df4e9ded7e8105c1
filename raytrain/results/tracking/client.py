"""The only code that touches W&B's client. It runs as a script, and answers one JSON request per line.

The client prints, hooks `sys.exit` and, in an outage, blocks the interpreter's exit.
In a process of its own it can be silenced and killed.
"""

import json
import os
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb
from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]
from wandb.sdk import wandb_setup
from wandb.sdk.lib import wbauth

_SETTINGS: dict[str, Any] = {
    "reinit": "create_new",
    "resume": "allow",
    "init_timeout": 30,
    "finish_timeout": 60,
    "finish_timeout_raises": True,
    "silent": True,
    "console": "off",
    "symlink": False,
    "x_transaction_log_flush_interval": 1,
    # These would describe this process, which trains nothing.
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
# A .wandb file is a LevelDB log: blocks of chunks, each headed by a checksum, a length and a kind.
_FILE_HEADER_BYTES, _BLOCK_BYTES = 7, 32768
_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


class Client:
    def __init__(self) -> None:
        self._runs: dict[str, wandb.Run] = {}

    def read_settings(self) -> dict[str, Any]:
        """What W&B's own settings say. Nothing is asked of the user or the server."""
        settings = wandb_setup.singleton().settings
        key = wbauth.authenticate_session(host=settings.base_url, source="raytrain", prompt=False)
        return {"has_key": key is not None, "mode": settings.mode}

    def open(self, run_id: str, config: dict[str, Any], known_points: int, **identity: Any) -> int:
        """The index of the first point to send."""
        if identity["mode"] == "offline":
            # An offline run cannot look back: each start is a new folder, and counts from 0.
            files = Path(identity["dir"]).glob(f"wandb/offline-run-*/run-{run_id}.wandb")
            known_points = max([known_points, *(_points_in(file, identity["project"]) for file in files)])
        run = wandb.init(id=run_id, config=config, settings=wandb.Settings(**_SETTINGS), **identity)
        self._runs[run_id] = run
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        # Online, W&B skips the points that its server has, but does not tell beforehand how many.
        return known_points if run.offline else 0

    def configure(self, run_id: str, config: dict[str, Any]) -> None:
        self._runs[run_id].config.update(config, allow_val_change=True)

    def log(
        self, run_id: str, first: int, points: list[dict], figures: dict[str, str], summary: dict[str, Any]
    ) -> None:
        """W&B's own step is a point's index. Ours can go back, in a clone, and W&B would drop such points."""
        run = self._runs[run_id]
        images = {name: wandb.Image(path) for name, path in figures.items()}
        may_be_skipped = run.resumed and first == 0
        (points[-1] if points and not may_be_skipped else summary).update(images)
        for index, point in enumerate(points, first):
            run.log(point, step=index, commit=True)
        run.summary.update(summary)

    def upload(self, run_id: str, name: str, folder: str, metadata: dict[str, Any]) -> None:
        run, artifact = self._runs[run_id], wandb.Artifact(name, "model", metadata=metadata)
        artifact.add_dir(folder, skip_cache=True)
        run.log_artifact(artifact)
        if not run.offline:
            artifact.wait()

    def finish(self, run_id: str, exit_code: int) -> None:
        self._runs.pop(run_id).finish(exit_code)


def records_in(file: Path) -> Iterator[Record]:
    """The records of a .wandb file, up to where a kill has cut it short."""
    content, position, pending = file.read_bytes(), _FILE_HEADER_BYTES, b""
    while position + _CHUNK_HEADER.size <= len(content):
        checksum, length, kind = _CHUNK_HEADER.unpack_from(content, position)
        position += _CHUNK_HEADER.size + length
        chunk = content[position - length : position]
        if zlib.crc32(bytes([kind]) + chunk) != checksum:
            return
        pending += chunk
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pending)
            pending = b""
        if (padding := -position % _BLOCK_BYTES) < _CHUNK_HEADER.size:
            position += padding


def _points_in(file: Path, project: str) -> int:
    count = 0
    for record in records_in(file):
        if record.HasField("run") and record.run.project != project:
            return 0
        if record.HasField("history"):
            count = record.history.step.num + 1
    return count


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    client = Client()
    for line in sys.stdin:
        try:
            method, arguments = json.loads(line)
            answer = {"value": getattr(client, method)(**arguments)}
        except Exception as error:
            answer = {"error": " ".join(str(error).split()) or type(error).__name__}
        print(json.dumps(answer), file=answers)
    # Runs that are still open have lost their driver.
    wandb.teardown(exit_code=1)


if __name__ == "__main__":
    _serve()
