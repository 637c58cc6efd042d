"""Stands in for Ray, as far as the adapter uses it. Like Ray, it starts a process that nobody waits for."""

import os
import subprocess
from pathlib import Path

cluster = {}


def init(*, address, num_cpus, num_gpus, object_store_memory, include_dashboard, _temp_dir):
    assert address == "local" and not include_dashboard and num_cpus >= num_gpus
    assert len(_temp_dir) < 40, "a socket's path below it would be too long"
    daemon = subprocess.Popen(["sleep", "600"])
    cluster.update(gpus=num_gpus, daemon=daemon)
    if ledger := os.environ.get("STAND_IN_LEDGER"):
        for pid in (os.getpid(), daemon.pid):
            (Path(ledger) / f"{pid}.pid").touch()


def shutdown():
    cluster.clear()
