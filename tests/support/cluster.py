"""A real Dask scheduler and workers, as processes on the loopback interface."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from distributed import Client, LocalCluster


def kill(worker):
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()


@contextmanager
def running_cluster(folder, *environments):
    """Yield the scheduler's address, and a worker for each environment, by its own address."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster, set_as_default=False) as client:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--nthreads", "2"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--local-directory", str(folder)]
        workers = [
            subprocess.Popen(
                [*command, "--name", f"worker{number}"],
                env={**os.environ, "PYTHONPATH": path, "TMPDIR": str(folder), **environment},
                start_new_session=True,
                stderr=subprocess.DEVNULL,
            )
            for number, environment in enumerate(environments)
        ]
        try:
            client.wait_for_workers(len(workers), timeout=120)
            names = client.run(lambda dask_worker: dask_worker.name)
            yield cluster.scheduler_address, {at: workers[int(name[6:])] for at, name in names.items()}
        finally:
            for worker in workers:
                kill(worker)
