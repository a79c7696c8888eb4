"""Waits until every pod of the lab is Ready and the router serves, or a run would calibrate on half a lab.

usage: await_lab.py NAMESPACE SELECTOR PODS URL
"""

import sys
import time

import urllib3
from kubernetes import client, config

WITHIN_S = 600


def obstacle(namespace: str, selector: str, wanted: int, url: str) -> str | None:
    try:
        pods = client.CoreV1Api().list_namespaced_pod(namespace, label_selector=selector, _request_timeout=5).items
        ready = sum(
            condition.type == "Ready" and condition.status == "True"
            for pod in pods
            if not pod.metadata.deletion_timestamp
            for condition in pod.status.conditions or []
        )
        # More pods than that means that an upgrade is still replacing them.
        if not ready == len(pods) == wanted:
            return f"{ready} of its {len(pods)} pods are Ready, and it should have {wanted}"
        status = urllib3.request("GET", f"{url}/ready", timeout=3, retries=False).status
    except (client.ApiException, urllib3.exceptions.HTTPError) as error:
        return str(error).splitlines()[0]
    return None if status == 200 else f"its router answers {status}"


def main(namespace: str, selector: str, pods: str, url: str) -> None:
    config.load_incluster_config()
    give_up_at, said = time.monotonic() + WITHIN_S, None
    while why := obstacle(namespace, selector, int(pods), url):
        if time.monotonic() > give_up_at:
            sys.exit(f"Gave up waiting for the lab: {why}")
        if why != said:
            print(f"Waiting for the lab: {(said := why)}", flush=True)
        time.sleep(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
