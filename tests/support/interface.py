"""What Firedamp offers, a line for each thing. `python -m support.interface > interface.txt`, in tests/, pins it."""

import inspect
import typing
from pathlib import Path

import msgspec
import typer
from ruamel.yaml import YAML
from support import tiny

import firedamp
from firedamp import plugins
from firedamp.cli.app import app
from firedamp.judge.check import next_steps
from firedamp.record.rows import OUTCOMES, SCHEMA
from firedamp.record.summary import EXIT_STATUS
from firedamp.report.monitoring.metrics import Metrics
from firedamp.report.monitoring.watch_metrics import NodeReading, WatchState
from firedamp.spec.plan import Plan
from firedamp.spec.scenario import Scenario
from firedamp.spec.target import Target

ROOT = Path(__file__).parents[2]


def _commands(words, command):
    yield words
    for place, argument in enumerate(each for each in command.params if each.param_type_name == "argument"):
        yield f"{words} argument {place + 1}{'' if argument.required else ' (optional)'}"
    for option in (each for each in command.params if each.param_type_name == "option"):
        value = ("" if option.is_flag else " VALUE") + (" (required)" if option.required else "")
        yield from (f"{words} {flag}{value}" for flag in (*option.opts, *option.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{words} {name}", inner)


def _python(name, thing):
    yield name
    if inspect.isfunction(thing):
        for place, each in enumerate(inspect.signature(thing).parameters.values(), 1):
            where = f" as argument {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            bare = each.replace(annotation=each.empty, default=each.empty)
            yield f"{name}({bare}{'' if each.default is each.empty else '='}){where}"
        if inspect.isclass(returned := inspect.signature(thing).return_annotation):
            yield from (f"{name}().{field}" for field in _attributes(returned))
    else:
        yield from (f"{name}.{field}" for field in _attributes(thing))


def _attributes(kind):
    if not kind.__module__.startswith("firedamp"):
        return []
    return [name for name in {*vars(kind), *typing.get_type_hints(kind)} if not name.startswith("_")]


def _metrics():
    metrics = Metrics()
    metrics.began(tiny.manifest(), Path())
    metrics.pulse(metrics._pulse._replace(kv_use={"node": 0.5}))
    watch = WatchState(url="url", up={"node": True}, nodes={"node": NodeReading(1, 1, "1")})
    for family in (*metrics.collect(), *watch.collect()):
        yield from (f"metric {sample.name}{{{','.join(sorted(sample.labels))}}}" for sample in family.samples)


def _values(path, value):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from _values(f"{path}.{key}", inner)


def _keys(path, kind, within=()):
    if isinstance(kind, msgspec.inspect.StructType) and kind.cls not in within:
        for field in kind.fields:
            yield f"{path}.{field.encode_name}"
            yield from _keys(f"{path}.{field.encode_name}", field.type, (*within, kind.cls))
    yield from (f"{path}: {value}" for value in getattr(kind, "values", ()))
    if choices := (getattr(kind, "extra", None) or {}).get("choices"):
        yield from (f"{path}: {value}" for value in choices())
    for inner in (*getattr(kind, "types", ()), getattr(kind, "item_type", None), getattr(kind, "type", None)):
        if inner:
            yield from _keys(path, inner, within)


def offered():
    lines = {*_commands("firedamp", typer.main.get_command(app)), *_metrics()}
    for name in firedamp.__all__:
        lines |= {*_python(f"python firedamp.{name}", getattr(firedamp, name))}
    lines |= {f"python firedamp.plugins.{name}" for name in plugins.__all__}
    for kind in Scenario, Target, Plan:
        lines |= {*_keys(f"file {kind.__name__.lower()}", msgspec.inspect.type_info(kind))}
    for folder in "scenarios", "chaos", "dashboards":
        lines |= {f"shipped {folder}/{path.name}" for path in (ROOT / folder).glob("*.[jy]*")}
    lines |= {*_values("chart values", YAML(typ="safe").load(ROOT / "helm/firedamp/values.yaml"))}
    lines |= {f"exit status {status} is {verdict}" for verdict, status in EXIT_STATUS.items()}
    lines |= {f"column {field.name}: {field.type}" for field in SCHEMA}
    return lines | {f"finding {kind}" for kind in next_steps()} | {f"outcome {name}" for name in OUTCOMES}


if __name__ == "__main__":
    print(*sorted(offered()), sep="\n")
