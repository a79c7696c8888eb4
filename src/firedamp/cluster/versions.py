"""Whether a node has the run's own software. Another Firedamp might build other prompts, or misread the run's."""

import platform
from importlib.metadata import version
from typing import Any

import ray

from firedamp.record.manifest import GENERATOR


def ask(**placing: Any) -> Any:
    """A reference to the versions on the node that these Ray options name."""

    # Nested, so that it travels as code and runs where Firedamp is missing.
    def versions() -> dict[str, str]:
        import importlib.metadata
        import platform

        found = {"Python": platform.python_version(), "Ray": importlib.metadata.version("ray")}
        try:
            found["Firedamp"] = importlib.metadata.version("firedamp")
            found["generator"] = str(importlib.import_module("firedamp.record.manifest").GENERATOR)
            importlib.import_module("firedamp.drive.driver")
        except Exception as error:
            found["failure"] = f"{type(error).__name__}: {error}"
        return found

    return ray.remote(versions).options(max_retries=0, **placing).remote()


def ours() -> dict[str, str]:
    return {
        "Python": platform.python_version(),
        "Ray": version("ray"),
        "Firedamp": version("firedamp"),
        "generator": str(GENERATOR),
    }


def mismatch(theirs: dict[str, str]) -> str | None:
    """What is wrong with a node, to follow its name."""
    own = ours()
    for name, wanted in own.items():
        parts = 2 if name == "Python" else None
        if name in theirs and theirs[name].split(".")[:parts] != wanted.split(".")[:parts]:
            return f"has {name} {theirs[name]}, and this run has {name} {wanted}"
    if "failure" in theirs:
        return f"has no working Firedamp ({theirs['failure']}), and this run has Firedamp {own['Firedamp']}"
    return None
