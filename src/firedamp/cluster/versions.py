"""Whether a node has the run's own software. Another Firedamp might build other prompts, or misread the run's."""

import platform
from importlib.metadata import version
from typing import Any

import ray

from firedamp.record.manifest import GENERATOR
from firedamp.spec.plugin_loader import loaded


def ask(**scheduling: Any) -> Any:
    """A reference to the versions on the node that these Ray options name. It tries the plug-ins there too."""
    plugins = [tuple(plugin) for plugin in loaded()]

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
        try:
            if plugins:
                loader = importlib.import_module("firedamp.spec.plugin_loader")
                loader.load_copies(map(loader.Plugin._make, plugins))
        except Exception as error:
            found["plug-in"] = str(error)
        return found

    # A worker that has loaded plug-ins is not used again.
    task: Any = ray.remote(max_calls=1 if plugins else 0)(versions)
    return task.options(max_retries=0, **scheduling).remote()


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
    if "task" in theirs:
        return f"could not run a task ({theirs['task']})"
    if "failure" in theirs:
        return f"has no working Firedamp ({theirs['failure']}), and this run has Firedamp {own['Firedamp']}"
    return f"can't load {theirs['plug-in']}" if "plug-in" in theirs else None
