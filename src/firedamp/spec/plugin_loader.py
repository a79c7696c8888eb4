"""Loads plug-ins, which are modules that register something as they are imported.

A plug-in stays loaded for the life of the process, as any import does. Only the caller and installed entry points name
plug-ins; nothing that is read from a run folder ever does.
"""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from os import PathLike, fspath
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from firedamp.spec.errors import InputError, os_error_as_input

ENTRY_POINTS = "firedamp.plugins"

Names = str | PathLike[str] | Iterable[str | PathLike[str]] | None


class Plugin(NamedTuple):
    """All that another process needs to load the same plug-in."""

    label: str  # its name in messages
    module: str
    file: str = ""
    source: bytes | None = None  # of one that is a single file; a package must be installed where it is loaded


_loaded: dict[str, Plugin] = {}


def load_plugins(names: Names = None, warn: Callable[[str], None] | None = None) -> None:
    """Loads the installed plug-ins, and then these files or modules. A bad one raises InputError, or goes to `warn`."""
    points = sorted(entry_points(group=ENTRY_POINTS), key=lambda point: point.name)
    wanted = [(f"the installed plug-in {point.name} ({point.module})", point.module) for point in points]
    named = [names] if isinstance(names, str | PathLike) else names or ()
    for label, name in [*wanted, *((f"--plugin {fspath(name)}", name) for name in named)]:
        try:
            if isinstance(name, str) and not name.endswith(".py") and all(map(str.isidentifier, name.split("."))):
                _load_module(label, name)
            else:
                _load_file(label, Path(name).expanduser())
        except InputError as error:
            if not warn:
                raise
            warn(str(error))


def loaded() -> list[Plugin]:
    return list(_loaded.values())


def load_copies(plugins: Iterable[Plugin]) -> None:
    """Loads in a worker or the guardian what `loaded` gave in the run's own process."""
    for plugin in plugins:
        _load(plugin)


def _load_file(label: str, path: Path) -> None:
    with os_error_as_input(label):
        source = path.read_bytes()
    # Named for its content, so that it shadows no module, and is loaded once however its path is spelt.
    _load(Plugin(label, f"firedamp_plugin_{hashlib.sha256(source).hexdigest()[:12]}", str(path.absolute()), source))


def _load_module(label: str, name: str) -> None:
    with _explained(label):
        module = importlib.import_module(name)
        file = getattr(module, "__file__", None) or ""
        is_one_file = not module.__package__ and file.endswith(".py")
        _loaded.setdefault(name, Plugin(label, name, file, Path(file).read_bytes() if is_one_file else None))


def _load(plugin: Plugin) -> None:
    with _explained(plugin.label):
        if plugin.source is None:
            _import_package(plugin)
        elif plugin.module not in sys.modules:
            module = sys.modules[plugin.module] = ModuleType(plugin.module)
            module.__file__ = plugin.file
            try:
                exec(compile(plugin.source, plugin.file, "exec"), module.__dict__)
            except BaseException:
                del sys.modules[plugin.module]
                raise
    _loaded.setdefault(plugin.module, plugin)


def _import_package(plugin: Plugin) -> None:
    """Imports a package. It looks last where the run found it, since a worker has another `sys.path`."""
    file = Path(plugin.file)
    depth = plugin.module.count(".") + (file.stem == "__init__")
    if depth < len(file.parents) and (home := str(file.parents[depth])) not in sys.path:
        sys.path.append(home)
    importlib.import_module(plugin.module)


@contextmanager
def _explained(label: str) -> Iterator[None]:
    """Turns whatever a plug-in raises into one line, with the plug-in's own line at which it did."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{label}: {cause}{where}") from None
