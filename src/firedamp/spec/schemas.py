"""JSON Schemas of the three kinds of file, for editors. They follow the types as the loader reads them.

A value that is typed with a unit, like `90s`, passes as any text, and only the loader checks it.
"""

from typing import Any

import msgspec
from msgspec import inspect

from firedamp.spec.plan import Plan
from firedamp.spec.scenario import Scenario
from firedamp.spec.target import Target

KINDS: dict[str, type] = {"target": Target, "scenario": Scenario, "plan": Plan}
_NOT_FOR_FILES = {"replica"}
_TYPED = ["string", "number"]


def schema(kind: str) -> dict[str, Any]:
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"Firedamp {kind}"}
    defined: dict[str, Any] = {}
    return head | _of(inspect.type_info(KINDS[kind]), defined) | {"$defs": defined}


def _of(kind: inspect.Type, defined: dict[str, Any]) -> dict[str, Any]:
    match kind:
        case inspect.Metadata(extra={"choices": choices}):
            return {"enum": sorted(choices())}
        case inspect.Metadata():
            return {"type": _TYPED} if kind.extra else _of(kind.type, defined)
        case inspect.UnionType():
            members = [_of(member, defined) for member in kind.types if not isinstance(member, inspect.NoneType)]
            return {"anyOf": members} if members[1:] else members[0]
        case inspect.StructType():
            if (name := kind.cls.__name__) not in defined:
                defined[name] = {}  # it may hold itself
                defined[name] = _of_struct(kind, defined)
            return {"$ref": f"#/$defs/{name}"}
        case inspect.ListType():  # a single item needs no brackets
            return {"anyOf": [{"type": "array", "items": _of(kind.item_type, defined)}, _of(kind.item_type, defined)]}
        case inspect.DictType():
            return {"type": "object", "additionalProperties": _of(kind.value_type, defined)}
        case inspect.LiteralType():
            return {"enum": list(kind.values)}
        case inspect.BoolType():
            return {"enum": [True, False, "yes", "no", "on", "off"]}
        case inspect.IntType():
            return {"type": ["integer", "string"], "pattern": "^[0-9]([0-9,_ ]*|[0-9.]* ?[kKM])$"}
        case inspect.FloatType():
            return {"type": ["number", "string"], "pattern": "^[0-9][0-9.]* ?[kKM]$"}
        case inspect.StrType():
            return {"type": [*_TYPED, "boolean"]}
    return {}


def _of_struct(kind: inspect.StructType, defined: dict[str, Any]) -> dict[str, Any]:
    fields = [field for field in kind.fields if field.encode_name not in _NOT_FOR_FILES]
    properties = {field.encode_name: _of(field.type, defined) for field in fields}
    for field in fields:
        if isinstance(field.default, str | int | float):
            properties[field.encode_name]["default"] = field.default
    described = {"description": " ".join(kind.cls.__doc__.split())} if kind.cls.__doc__ else {}
    required = [field.encode_name for field in fields if field.required]
    return described | {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def as_json(kind: str) -> str:
    return msgspec.json.format(msgspec.json.encode(schema(kind))).decode()
