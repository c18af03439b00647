"""Runs a `.kiln` file through Ray Data and Ray Serve on a cluster of its own, and pickles what they answered.

Nothing but that cluster is contacted. Each switch below was read from the source of the pinned release of Ray.
"""

import os

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # Ray Data would query a Prometheus server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Else the node's address is found by routing to a public DNS server.
    "RAY_SERVE_DEFAULT_HTTP_HOST": "127.0.0.1",
    "no_proxy": "127.0.0.1,localhost",
    "CUDA_VISIBLE_DEVICES": "",
}

import pickle
import socket
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from unittest import mock

import numpy as np
import ray
from ray import serve
from ray._private.accelerators import get_all_accelerator_resource_names
from ray._private.node import Node

from kilnrt import KilnError
from kilnrt.serving import Predictor, deployment

PATIENCE = 120


def start(folder):
    # The API server asks cloud metadata addresses even with the dashboard and usage statistics off.
    with mock.patch.object(Node, "start_api_server"), mock.patch.object(Node, "start_monitor"):
        ray.init(
            address="local",
            num_cpus=3,
            num_gpus=0,
            resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),  # So that none is looked for.
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )


def through_data(path, columns):
    meeting = tempfile.mkdtemp(dir=path.parent)

    class Signed(Predictor):
        """Waits for the other worker, so that both have a share."""

        def __call__(self, batch):
            Path(meeting, str(os.getpid())).touch()
            deadline = time.monotonic() + PATIENCE
            while len(os.listdir(meeting)) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            return super().__call__(batch) | {"worker": np.full(len(batch["row"]), os.getpid())}

    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    pool = ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1)
    dataset = ray.data.from_items(rows, override_num_blocks=4)
    return dataset.map_batches(Signed, fn_constructor_args=(path,), batch_size=11, compute=pool).take_all()


def through_serve(path, requests, bodies):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    handle = serve.run(deployment(path, num_replicas=2))
    (replicas,) = serve.status().applications["default"].deployments.values()

    def outcome(pending):
        try:
            return pending.result()
        except KilnError as error:
            return str(error)

    def post(body):
        try:
            response = urllib.request.urlopen(f"http://127.0.0.1:{port}/", body, PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        return response.status, response.read()

    pending = [handle.predict.remote(request) for request in requests]
    return sum(replicas.replica_states.values()), list(map(outcome, pending)), list(map(post, bodies))


if __name__ == "__main__":
    path, job = map(Path, sys.argv[1:])
    columns, requests, bodies = pickle.loads(job.read_bytes())
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # A socket's path is short.
        start(folder)
        try:
            addresses = [node["NodeManagerAddress"] for node in ray.nodes()]
            job.write_bytes(
                pickle.dumps((addresses, through_data(path, columns), through_serve(path, requests, bodies)))
            )
        finally:
            ray.shutdown()
