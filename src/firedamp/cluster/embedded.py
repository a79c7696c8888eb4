"""Starts Ray on this machine so that it listens on loopback, behind a token, and contacts nothing else.

Left alone, Ray listens on every interface, looks up its route to a public address, and asks three cloud metadata
services what it runs on. The settings that stop this are internal to it, so its version is bounded and a test traces
what it connects to.
"""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TOKEN = secrets.token_hex(32)  # one a process, since Ray reads it only once
_OBJECT_STORE_BYTES = 100 << 20
# Nobody reads an embedded Ray's metrics, and it has only one node. These cut the CPU that it uses when idle.
_QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_event_stats": "0",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_kill_idle_workers_interval_ms": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_free_objects_period_milliseconds": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}


@contextmanager
def environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def embedded_ray(actors: int) -> Iterator[None]:
    private = environment(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # off, on any system, means loopback only
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=_TOKEN,
        RAY_worker_niceness="0",  # Ray's own 15 starves drivers on a busy machine, which spoils their timing
        **_QUIET,
    )
    # Under /tmp, since the paths of Ray's sockets must stay short.
    with private, tempfile.TemporaryDirectory(prefix="fd", dir="/tmp", ignore_cleanup_errors=True) as home:
        import ray
        from ray._private import ray_constants

        ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before we set its environment
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with this file, Ray asks no metadata service
        try:
            # Python's own user folder is found through HOME too, and Firedamp may be installed there.
            with environment(HOME=home, PYTHONUSERBASE=site.getuserbase()):
                ray.init(
                    address="local",
                    num_cpus=actors,
                    num_gpus=0,
                    resources={"TPU": 0},
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=home,
                )
            if node := ray._private.worker._global_node:
                # They poll for logs that nobody is shown, serve no dashboard, and have no cluster to scale.
                for kill in node.kill_log_monitor, node.kill_dashboard, node.kill_monitor:
                    kill(check_alive=False)
            yield
        finally:
            ray.shutdown()
