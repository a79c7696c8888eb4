"""Gates a deployment. It floods the target and probes its limits, so give it one that you operate, before launch.

LAUNCH_TARGET=staging.yaml LAUNCH_SCENARIO=soak pytest test_launch_gate.py
"""

import os

import pytest

import firedamp


@pytest.fixture
def flags():
    return {
        "target": os.environ["LAUNCH_TARGET"],
        "label": {"release": os.environ.get("LAUNCH_RELEASE", "unnamed")},
        "ray": "off",
        "yes": True,
    }


def require_pass(result):
    """Not `verdict != "fail"`: an inconclusive run is no evidence for a launch."""
    summary, folder = result
    reasons = [f"{finding.kind}: {finding.message}" for finding in summary.findings] + summary.missing_evidence
    assert summary.verdict == "pass", "\n".join([summary.verdict, *reasons, f"See {folder / 'report.html'}"])


def test_the_edges_hold(flags):
    require_pass(firedamp.check(**flags))


def test_the_load_is_served(flags):
    require_pass(firedamp.run(os.environ.get("LAUNCH_SCENARIO", "soak"), **flags))
