"""Real Ray clusters on loopback, whose every process the test has started and ends by its id."""

import json
import os
import secrets
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.projects import PATIENCE_SECONDS, while_running
from tests.support.running import wait_until

RAY = str(Path(sys.executable).with_name("ray"))
# Ray would turn 127.0.0.1 into the machine's outward address.
HEAD_HOST = "127.0.0.2"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("", 0))
        return [each.getsockname()[1] for each in sockets]


def fetch(url, token):
    """None while nothing answers."""
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with suppress(OSError), _DIRECT.open(request, timeout=30) as response:
        return response.read().decode()


def family_of(pid):
    """A process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def kill_tree(process):
    for member in family_of(process.pid) if process.poll() is None else []:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def unshared(kinds, preparation):
    """What to put before a command to run it in new namespaces. Skips the test where that is not allowed."""
    as_root = ["--map-root-user"] * (os.geteuid() != 0)
    prefix = ["unshare", *as_root, *kinds, "sh", "-c", f'{preparation} && exec "$@"', "unshared"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"`unshare {' '.join(kinds)}` does not work here: {getattr(error, 'stderr', error)}")
    return prefix


class Node:
    def __init__(self, folder, host, arguments, env, prefix=()):
        self.folder, self.host = folder, host
        folder.mkdir()
        (self.metrics_port,) = free_ports(1)
        flags = [f"--node-ip-address={host}", f"--temp-dir={folder}/ray", "--object-store-memory=4000000000"]
        flags += [f"--metrics-export-port={self.metrics_port}", "--dashboard-agent-listen-port=0"]
        flags += ["--min-worker-port=0", "--max-worker-port=0", "--disable-usage-stats"]
        with (folder / "node.log").open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, RAY, "start", "--block", *flags, *arguments],
                cwd=folder,
                # Without bytecode, each process would compile the node's copy of raytrain again.
                env=os.environ | env | {"TMPDIR": str(folder), "PYTHONDONTWRITEBYTECODE": ""},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def pids(self):
        return {member.pid for member in family_of(self.process.pid)}


class Cluster:
    """A head without CPUs, and the nodes that are added. `folder` must be short, since it holds sockets."""

    def __init__(self, folder):
        self.folder, self.nodes, self._token = folder, [], secrets.token_hex(16)
        self._port, self._dashboard_port = free_ports(2)
        self.address = f"{HEAD_HOST}:{self._port}"
        self.dashboard = f"http://{HEAD_HOST}:{self._dashboard_port}"
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._token,
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_health_check_period_ms": "1000",
            "RAY_metrics_report_interval_ms": "2000",
            "RAY_enable_worker_prestart": "0",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }

    def start_head(self, *arguments, env=None):
        flags = ["--head", "--num-cpus=0", "--num-gpus=0", f"--port={self._port}", *arguments]
        flags += [f"--dashboard-host={HEAD_HOST}", f"--dashboard-port={self._dashboard_port}"]
        flags += [f"--ray-client-server-port={free_ports(1)[0]}"]
        self.nodes.append(head := Node(self.folder / "head", HEAD_HOST, flags, self.env | (env or {})))
        while_running(head.process, lambda: self.listed("nodes", "ALIVE"))

    def add_nodes(self, count, hidden, gpus=0):
        """Nodes with two CPUs, which see nothing of the head's folder or of the `hidden` ones."""
        covers = " && ".join(f"mount -t tmpfs none '{path}'" for path in [self.folder / "head", *hidden])
        flags = [f"--address={self.address}", "--num-cpus=2", f"--num-gpus={gpus}"]
        for number in range(len(self.nodes), len(self.nodes) + count):
            host, prefix = f"127.0.0.{number + 2}", unshared(["--mount"], covers)
            self.nodes.append(Node(self.folder / f"node{number}", host, flags, self.env, prefix))
        while_running(self.nodes[-1].process, lambda: self.worker_count() == len(self.workers()))

    def workers(self):
        return [node for node in self.nodes[1:] if node.process.poll() is None]

    def worker_count(self):
        return sum(not node["is_head_node"] for node in self.listed("nodes", "ALIVE"))

    def ask(self, path):
        return json.loads(wait_until(lambda: fetch(self.dashboard + path, self._token), PATIENCE_SECONDS))

    def listed(self, kind, *states):
        rows = self.ask(f"/api/v0/{kind}?limit=10000&detail=1")["data"]["result"]["result"]
        return [row for row in rows if not states or row["state"] in states]

    def metrics(self, node):
        return fetch(f"http://{node.host}:{node.metrics_port}/metrics", self._token) or ""

    def train_runs(self, sweep):
        runs = self.ask("/api/train/v2/runs/v1")["train_runs"]
        return [run["status"] for run in runs if run["name"].startswith(f"{sweep}-")]

    def leftovers(self):
        """Reservations, and actors other than those that Ray keeps once for a whole cluster."""
        actors = [row["class_name"] for row in self.listed("actors", "ALIVE", "PENDING_CREATION")]
        groups = self.listed("placement_groups", "PENDING", "CREATED", "RESCHEDULING")
        return groups + [
            name for name in actors if name not in ("TrainStateActor", "_AutoscalingCoordinatorActor")
        ]

    def stop(self):
        for node in self.nodes:
            kill_tree(node.process)
