"""The JSON Schema of an answer, as llguidance should read it."""

import json
import re
from dataclasses import dataclass
from typing import Any

from inf2serve.engine.matcher.schemas import BOUNDS, MAY_ADD_KEYS, Node
from inf2serve.engine.matcher.source import json_rule

MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
SCHEMAS_OR_LISTS = (
    *("allOf", "anyOf", "oneOf"),
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
)
OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
"""With one of these, an object may have keys that are not in its `properties`."""
BEYOND_A_LEXER = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")
"""Lookaround, word boundaries and backreferences."""
LARGEST_BOUND = 9e18
"""llguidance counts in 64 bits. Some schemas spell out the whole range of a long or a double."""


@dataclass(frozen=True)
class AnswerSchema:
    schema: Node
    is_strict: bool = True
    """Otherwise what cannot be enforced is passed over, rather than refused."""

    def as_lark(self) -> str:
        """The body of a rule."""
        schema = json.loads(json.dumps(self.schema))  # A reply may echo the client's own.
        nodes = _subschemas(schema)
        may_close = not any(map(_combines, nodes))
        for node in nodes:
            if may_close and _lists_all_keys(node):
                node["additionalProperties"] = False  # Or a model makes up keys without end.
            if node.get("propertyNames") == {"type": "string"}:  # As zod writes every record.
                del node["propertyNames"]
            if not self.is_strict:
                _drop_unenforceable(node)
        return json_rule(schema, is_lenient=not self.is_strict)


def _drop_unenforceable(node: Node) -> None:
    """What llguidance refuses even when it is lenient."""
    if BEYOND_A_LEXER.search(str(node.get("pattern")).replace(r"\\", "_")):
        del node["pattern"]
    for key in BOUNDS:
        if isinstance(node.get(key), int | float) and abs(node[key]) > LARGEST_BOUND:
            del node[key]


def _subschemas(root: Node) -> list[Node]:
    nodes = [root]
    for node in nodes:  # The list grows meanwhile.
        inner = [each for key in SCHEMAS_OR_LISTS for each in _as_list(node.get(key))]
        for key in MAPS_OF_SCHEMAS:
            inner += node[key].values() if isinstance(node.get(key), dict) else ()
        nodes += [each for each in inner if isinstance(each, dict)]
    return nodes


def _combines(node: Node) -> bool:
    """Whether several subschemas apply to one value, so that none can be narrowed by itself."""
    has_own_keys = not node.keys().isdisjoint({"properties", "required", *OTHER_KEYS})
    others = len(node.keys() & {"$ref", "anyOf"}) + len(_as_list(node.get("allOf", [])))
    return has_own_keys + others > 1 or not node.keys().isdisjoint({"oneOf", *MAY_ADD_KEYS})


def _lists_all_keys(node: Node) -> bool:
    listed = node.get("properties")
    if not (listed and isinstance(listed, dict) and OTHER_KEYS.isdisjoint(node)):
        return False
    return all(str(key) in listed for key in _as_list(node.get("required", [])))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
