"""Writes YAML that our loader reads back as it was."""

import io
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString


def as_yaml(fields: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 20
    yaml.indent(sequence=4, offset=2)
    yaml.dump(_spelled(fields), text)
    return text.getvalue().rstrip("\n")


def _spelled(value: Any, in_body: bool = False) -> Any:
    """Prepares a value for YAML. A request's `body` is JSON, in which a null and an exponent mean something."""
    match value:
        case dict():
            kept = {name: item for name, item in value.items() if in_body or item not in (None, {})}
            return {name: _spelled(item, in_body or name == "body") for name, item in kept.items()}
        case list():
            return [_spelled(item, in_body) for item in value]
        case str():
            return DoubleQuotedScalarString(value)  # the one style that can hold any character
        case float() if "e" in repr(value) and not in_body:
            return np.format_float_positional(value, trim="-")  # a duration has no exponent
    return value
