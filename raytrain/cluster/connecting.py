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

from raytrain.errors import InputError, RunError, require
from raytrain.results.progress import say
from raytrain.results.storage import Folder

LOG_FILE = "ray.log"

_PRIVATE_CLUSTER_SETTINGS = {
    # Loopback, where Ray would take the machine's outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "1",
    # On a laptop, Ray's bookkeeping takes its time from the trials. Our only tasks are calls to the mailbox.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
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
        log = stack.enter_context(_log_file(folder))
        _divert_workers(stack, log)
        # Under `uv run`, Ray would build a new environment for every worker.
        stack.enter_context(
            mock.patch.object(ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        )
        stack.callback(ray.shutdown, wait_for_processes=True)
        _divert_loggers(stack, log)
        with _signal_handlers_kept(), _stderr_into(log):
            dashboard = _start_private(stack) if address == "local" else _join(address)
        # `ray.init` has removed a handler.
        _divert_loggers(stack, log)
        if dashboard:
            has_login = ray._private.authentication.authentication_utils.is_token_auth_enabled()
            say(f"Ray dashboard: http://{dashboard}" + " (`ray get-auth-token` prints the login)" * has_login)
        if folder.local and "runtime_resources" in folder.local.parts:
            say(f"Warning: Ray will delete {folder} with the job's working folder. Put --out elsewhere")
        yield address == "local"


def _start_private(stack: ExitStack) -> str | None:
    stack.enter_context(mock.patch.dict(os.environ, _PRIVATE_CLUSTER_SETTINGS))
    stack.enter_context(mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False))
    return ray.init("local", configure_logging=False).dashboard_url


def _join(address: str) -> str | None:
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    # Workers run this very raytrain, whichever their nodes have. A job's own list cannot be added to.
    environment = {} if job.get("py_modules") else {"py_modules": [str(Path(__file__).parents[1])]}
    try:
        return ray.init(address, configure_logging=False, runtime_env=environment).dashboard_url
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}") from error


@contextmanager
def _stderr_into(log: TextIO) -> Iterator[None]:
    """Ray's C++ parts write to the descriptor, past Python's logging."""
    own = os.dup(2)
    os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(own, 2)
        os.close(own)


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
        with suppress(OSError):
            if not folder.local and folder.has(LOG_FILE):
                path.write_bytes(folder.read(LOG_FILE))
        file = path.open("a", buffering=1, errors="replace")
        try:
            yield file
        finally:
            with suppress(OSError, RunError):
                file.close()
                if not folder.local:
                    folder.write(LOG_FILE, path.read_bytes())


def _divert_workers(stack: ExitStack, file: TextIO) -> None:
    def write(data: dict[str, Any], ignore_prefix: bool) -> None:
        # The autoscaler repeats its whole status every few seconds; `ray status` shows it.
        if data.get("pid") != "autoscaler":
            source = f"{data.get('actor_name') or ''} {data.get('pid')}".strip()
            with suppress(OSError, ValueError):
                file.writelines(f"({source}) {line}\n" for line in data["lines"])

    # What workers print, and what Ray's services report, reaches the driver through this one function.
    stack.enter_context(mock.patch.object(ray._private.worker, "print_to_stdstream", write))


def _divert_loggers(stack: ExitStack, file: TextIO) -> None:
    handler = logging.StreamHandler(file)
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    for name in ("ray", "ray.train", "ray.tune", "ray.data"):
        stack.enter_context(mock.patch.object(logging.getLogger(name), "handlers", [handler]))
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=r"ray\.")
