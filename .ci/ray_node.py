"""Runs `ray start` for a test node, without Ray's route look-up to a public address.

usage: python ray_node.py NODE_IP [ray start arguments]
HOME must hold a ray_bootstrap_config.yaml containing {}. Uses Ray's private API (2.61).
"""

import os
import sys

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # for Ray's child processes

from ray._private import ray_constants, services

node_ip, *arguments = sys.argv[1:]
ray_constants.ENABLE_RAY_CLUSTER = True  # a worker node refuses to start otherwise
services.node_ip_address_from_perspective = lambda address=None: node_ip

from ray.scripts.scripts import main  # noqa: E402

sys.argv = ["ray", "start", "--node-ip-address", node_ip, *arguments]
main()
