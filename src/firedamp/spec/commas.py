"""Puts together numbers that YAML has split at their commas, as it does inside `{...}` and `[...]`.

Only what could not be read as YAML split it is joined, so `[1,500]` stays two numbers. The field's reader then takes
`1,000`, or refuses `0,5`, as it would anywhere else.
"""

import re
from itertools import pairwise

from ruamel.yaml.nodes import Node, ScalarNode

_BEFORE_COMMA = re.compile(r"[\d,.]{0,30}\d")


def _is_plain(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.style is None


def _is_split(left: Node, right: Node) -> bool:
    """Whether nothing but a comma stands between two digits."""
    if not (_is_plain(left) and _is_plain(right) and left.end_mark.index + 1 == right.start_mark.index):
        return False
    return bool(_BEFORE_COMMA.fullmatch(left.value) and right.value[:1].isdigit())


def _joined(left: Node, right: Node) -> ScalarNode:
    return ScalarNode(left.tag, f"{left.value},{right.value}", left.start_mark, right.end_mark)


def joined_entries(entries: list[tuple[Node, Node]]) -> list[tuple[Node, Node]]:
    """Joins a mapping's values. YAML takes the `000` of `{requests: 1,000}` for a key with no value."""
    joined: list[tuple[Node, Node]] = []
    for key, value in entries:
        if joined and _is_plain(value) and not value.value and _is_split(joined[-1][1], key):
            joined[-1] = joined[-1][0], _joined(joined[-1][1], key)
        else:
            joined.append((key, value))
    return joined


def joined_items(items: list[Node], most: int) -> list[Node]:
    """Joins a list of at most `most` numbers above zero, if it has a `,000`, or too many and a space between some."""
    splits = [_is_split(left, right) for left, right in pairwise(items)]
    has_zeros = any(split and item.value == "000" for split, item in zip(splits, items[1:], strict=True))
    if not (has_zeros or (len(items) > most and not all(splits))):
        return items
    joined = items[:1]
    for item in items[1:]:
        if _is_split(joined[-1], item):
            joined[-1] = _joined(joined[-1], item)
        else:
            joined.append(item)
    return joined
