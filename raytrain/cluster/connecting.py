"""Joining a Ray cluster or starting a private one."""

import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray

from raytrain.cluster.ray_log import divert_loggers, divert_workers, log_file, stderr_into
from raytrain.errors import InputError, require
from raytrain.results.progress import say
from raytrain.results.storage import Folder

_DYING_SECONDS = 5.0

_PRIVATE_CLUSTER_SETTINGS = {
    # Loopback, where Ray would take the machine's outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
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
        log = stack.enter_context(log_file(folder))
        divert_workers(stack, log)
        # Under `uv run`, Ray would build a new environment for every worker.
        stack.enter_context(
            mock.patch.object(ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        )
        stack.callback(_disconnect)
        divert_loggers(stack, log)
        with _signal_handlers_kept(), stderr_into(log):
            dashboard = _start_private(stack) if address == "local" else _join(address)
        # `ray.init` has removed a handler.
        divert_loggers(stack, log)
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


def _disconnect() -> None:
    """`ray.shutdown` waits for the processes that it started, but not for theirs."""
    node, offspring = ray._private.worker._global_node, []
    for _, process in node.live_processes() if node else []:
        with suppress(psutil.Error):
            offspring += psutil.Process(process.pid).children(recursive=True)
    ray.shutdown(wait_for_processes=True)
    for child in offspring:
        with suppress(psutil.Error):
            child.kill()
    deadline = time.monotonic() + _DYING_SECONDS
    while any(map(_is_alive, offspring)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _join(address: str) -> str | None:
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    # Workers run this very raytrain, whichever their nodes have. A job's own list cannot be added to.
    environment = {} if job.get("py_modules") else {"py_modules": [str(Path(__file__).parents[1])]}
    try:
        return ray.init(address, configure_logging=False, runtime_env=environment).dashboard_url
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}") from error


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """`ray.init` makes SIGTERM end the process, which would lose what is not yet saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
