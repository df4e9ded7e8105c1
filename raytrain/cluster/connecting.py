"""Joining a Ray cluster or starting a private one, with Ray's own output going to a log file."""

import json
import logging
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

import ray

from raytrain.errors import InputError, require
from raytrain.results.progress import say
from raytrain.results.storage import Folder

LOG_FILE = "ray.log"

_PRIVATE_CLUSTER_SETTINGS = {
    # Loopback, where Ray would take the machine's outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "1",
}


def on_this_node(actor_class: type, **options: Any) -> Any:
    """An actor class whose instances live and die with the driver's node."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=here, **options)(actor_class)


@contextmanager
def connected(address: str | None, folder: Folder) -> Iterator[bool]:
    """Yields whether the cluster is our own. A Ray that the caller has started is used as it is."""
    if ray.is_initialized():
        require(not address, "this process is connected to Ray already: leave out the address")
        yield False
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    require(
        not address.startswith(("ray://", "http")),
        f"cannot drive a sweep through {address}: use `ray job submit`, or run on a node with --address auto",
    )
    with ExitStack() as stack:
        _divert_output(stack, stack.enter_context(_log_file(folder)))
        # Under `uv run`, Ray would build a new environment for every worker.
        stack.enter_context(
            mock.patch.object(ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        )
        stack.callback(ray.shutdown, wait_for_processes=True)
        with _signal_handlers_kept():
            if address == "local":
                _start_private(stack)
            else:
                _join(address)
        yield address == "local"


def _start_private(stack: ExitStack) -> None:
    stack.enter_context(mock.patch.dict(os.environ, _PRIVATE_CLUSTER_SETTINGS))
    stack.enter_context(mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False))
    context = ray.init("local", include_dashboard=True, configure_logging=False)
    if context.dashboard_url:
        say(f"Ray dashboard: http://{context.dashboard_url} (`ray get-auth-token` prints the login)")


def _join(address: str) -> None:
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    # Workers run this very raytrain, whichever their nodes have. A job's own list cannot be added to.
    environment = {} if job.get("py_modules") else {"py_modules": [str(Path(__file__).parents[1])]}
    try:
        context = ray.init(address, configure_logging=False, runtime_env=environment)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}") from error
    if context.dashboard_url:
        say(f"Ray dashboard: http://{context.dashboard_url}")


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """`ray.init` makes SIGTERM end the process, which would lose what is not yet saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _log_file(folder: Folder) -> Iterator[TextIO]:
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        path = (folder.local or Path(scratch)) / LOG_FILE
        file = path.open("a", buffering=1, errors="replace")
        try:
            yield file
        finally:
            with suppress(OSError):
                file.close()
                if not folder.local:
                    folder.write(LOG_FILE, path.read_bytes())


def _divert_output(stack: ExitStack, file: TextIO) -> None:
    def write(data: dict[str, Any], ignore_prefix: bool) -> None:
        # The autoscaler repeats its whole status every few seconds; `ray status` shows it.
        if data.get("pid") != "autoscaler":
            source = f"{data.get('actor_name') or ''} {data.get('pid')}".strip()
            with suppress(OSError, ValueError):
                file.writelines(f"({source}) {line}\n" for line in data["lines"])

    # What workers print, and what Ray's services report, reaches the driver through this one function.
    stack.enter_context(mock.patch.object(ray._private.worker, "print_to_stdstream", write))
    handler = logging.StreamHandler(file)
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    for name in ("ray", "ray.train", "ray.tune", "ray.data"):
        stack.enter_context(mock.patch.object(logging.getLogger(name), "handlers", [handler]))
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"ray\.")
