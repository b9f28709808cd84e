"""Reads a tool's JSON Schema into a graph of the values that it allows.

llguidance has a reader of its own, but that fixes the order of keys and allows undeclared ones.
Either can change what a model meant to call. So objects, arrays and unions are read here, and
only strings and numbers are left to llguidance.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, LLTokenizer

from inf2serve.engine.matcher.source import json_grammar

Node = dict[str, Any]

SCALAR_TYPES = frozenset({"null", "boolean", "integer", "number", "string"})
TYPES = SCALAR_TYPES | {"array", "object"}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
SCALAR_KEYWORDS = (
    *("const", "enum", "minLength", "maxLength", "pattern", "format"),
    *BOUNDS,
    "multipleOf",
)
KEYWORD_TYPES: dict[str, Any] = {
    "$ref": str,
    "type": str | list,
    "items": dict | bool | list,
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"], list),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["additionalProperties", "additionalItems"], dict | bool),
    **dict.fromkeys(["minItems", "maxItems", "minProperties", "maxProperties"], int),
}
MAY_ADD_KEYS = {
    *("then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
UNENFORCED = MAY_ADD_KEYS | {
    *("not", "if", "contains", "minContains", "maxContains", "uniqueItems"),
    *("propertyNames", "unevaluatedItems"),
}
NOTHING: Node = {"enum": []}
ANY_KEYS: Node = {"additionalProperties": True}
ARGUMENTS: Node = {"type": "object", "properties": {}}
_BYTES = LLTokenizer("byte", slices=[])


class Unenforceable(Exception):
    """A strict schema has a keyword that no grammar here can enforce."""


@dataclass
class ScalarShape:
    types: frozenset[str]
    constraints: list[Node]

    @property
    def schema(self) -> Node:
        return {"allOf": [{"type": sorted(self.types)}, *self.constraints]}


@dataclass
class ArrayShape:
    prefix: list[int]
    rest: int
    fewest: int
    most: int | None


@dataclass
class ObjectShape:
    declared: dict[str, int]
    required: list[str]
    others: list[tuple[ScalarShape | None, int]]
    """The undeclared keys that are allowed, None standing for any, each with its value."""
    fewest: int
    most: int | None


Shape = ScalarShape | ArrayShape | ObjectShape | int
"""An int, here and within the shapes, is the index of a value in the graph."""


def read_schema(schema: Node, is_strict: bool) -> list[list[Shape]]:
    """For each value, the shapes that it may take. The first value is the arguments."""
    return _SchemaReader(schema, is_strict).read()


class _SchemaReader:
    """A value is a list of nodes that all apply to it. A queue stands in for recursion."""

    def __init__(self, root: Node, is_strict: bool) -> None:
        self._root, self._is_strict = root, is_strict
        self._indices: dict[tuple[frozenset[int], frozenset[int]], int] = {}
        self._queue: list[tuple[list[Node], frozenset[int]]] = []

    def read(self) -> list[list[Shape]]:
        self._value([self._root, ARGUMENTS])
        return [self._shapes(*each) for each in self._queue]  # The queue grows meanwhile.

    def _give_up(self, keyword: str, reason: str = "is not supported") -> None:
        if self._is_strict:
            raise Unenforceable(f"{keyword} {reason}")

    def _value(self, schemas: Iterable[Any], settled: frozenset[int] = frozenset()) -> int:
        """`settled` has the ids of the unions whose option is already among the schemas."""
        nodes = self._flatten(schemas)
        key = frozenset(map(id, nodes)), settled
        if key not in self._indices:
            self._indices[key] = len(self._queue)
            self._queue.append((nodes, settled))
        return self._indices[key]

    def _flatten(self, schemas: Iterable[Any]) -> list[Node]:
        """The nodes that constrain a value, after following `$ref` and `allOf`."""
        nodes: dict[int, Node] = {}
        pending = list(schemas)
        for node in pending:
            if not isinstance(node, dict | bool):
                self._give_up("a subschema", "is neither an object nor a boolean")
            # zod writes `{"not": {}}` for a value that is undefined.
            elif node is False or (node is not True and node.get("not") in ({}, True)):
                return [NOTHING]
            elif node is not True and id(node) not in nodes:
                nodes[id(node)] = node
                self._check_keywords(node)
                pending += _get(node, "allOf", [])
                if reference := _get(node, "$ref"):
                    pending.append(self._resolve(reference))
        matters = {*KEYWORD_TYPES, *SCALAR_KEYWORDS, *UNENFORCED} - {"$ref", "allOf"}
        return [node for node in nodes.values() if not matters.isdisjoint(node)]

    def _check_keywords(self, node: Node) -> None:
        for keyword, value in node.items():
            if keyword in UNENFORCED and (keyword, value) != ("uniqueItems", False):
                self._give_up(keyword)
            elif keyword in KEYWORD_TYPES and _get(node, keyword) is None:
                self._give_up(keyword, "has a value that JSON Schema does not allow")

    def _resolve(self, reference: str) -> Any:
        address, _, pointer = unquote(reference).partition("#")
        try:
            node: Any = self._root
            if address or pointer[:1] not in ("", "/"):
                named = _by_name(self._root)
                node = named[address] if address else node
                if pointer[:1] not in ("", "/"):
                    return named[f"#{pointer}"]
            for step in pointer.split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                node = node[int(step)] if isinstance(node, list) else node[step]
            return node
        except (LookupError, TypeError, ValueError):
            self._give_up("$ref", f"points to {reference[:100]}, which is not in the schema")
            return ANY_KEYS

    def _shapes(self, nodes: list[Node], settled: frozenset[int]) -> list[Shape]:
        for keyword in ("anyOf", "oneOf"):
            for options in _each(nodes, keyword):
                if id(options) not in settled:
                    if keyword == "oneOf" and self._is_strict:
                        self._check_exclusive(nodes, options)
                    return [self._value([*nodes, o], settled | {id(options)}) for o in options]
        types, literals = _types(nodes), _literals(nodes)
        shapes: list[Shape] = []
        if scalars := self._scalars(nodes, types & SCALAR_TYPES):
            shapes.append(scalars)
        for name, kind, read in (("object", dict, self._object), ("array", list, self._array)):
            if name in types and literals is None:
                shapes.append(read(nodes))
            elif name in types:
                values = [each for each in literals or [] if isinstance(each, kind)]
                shapes += [read([*nodes, _exactly(each)]) for each in values]
        return shapes

    def _check_exclusive(self, nodes: list[Node], options: list[Any]) -> None:
        """`oneOf` is enforced as `anyOf`, which is the same if no value fits two options."""
        flattened = [self._flatten([*nodes, each]) for each in options]
        for first, second in combinations(flattened, 2):
            both = first + second
            tags = (self._flatten(self._property(both, key)) for key in _required(both))
            is_tagged = _types(both) == {"object"} and any(_literals(tag) == [] for tag in tags)
            if _types(both) and _literals(both) != [] and not is_tagged:
                self._give_up("oneOf", "has options that one value could both fit")

    def _scalars(self, nodes: list[Node], types: frozenset[str]) -> ScalarShape | None:
        """What llguidance can enforce of the nodes' keywords, or None if no scalar fits them."""
        if not types:
            return None
        shape = ScalarShape(types, [])
        for node in nodes:
            kept: Node = {}
            for keyword in filter(node.__contains__, SCALAR_KEYWORDS):
                trial = ScalarShape(types, [*shape.constraints, kept | {keyword: node[keyword]}])
                error = _complaint(json_grammar(trial.schema).text)
                if "Unsatisfiable" in error:
                    return None
                if error:
                    self._give_up(keyword, f"{str(node[keyword])[:100]!r} is not supported")
                else:
                    kept[keyword] = node[keyword]
            shape.constraints += [kept] if kept else []
        return shape

    def _array(self, nodes: list[Node]) -> ArrayShape:
        parts = list(map(_items, nodes))
        length = max((len(prefix) for prefix, _ in parts), default=0)
        values = [
            self._value(prefix[i] if i < len(prefix) else rest for prefix, rest in parts)
            for i in range(length + 1)
        ]
        return ArrayShape(values[:-1], values[-1], *_bounds(nodes, "Items"))

    def _object(self, nodes: list[Node]) -> ObjectShape:
        required = _required(nodes)
        keys = [*required, *(key for each in _each(nodes, "properties") for key in each)]
        declared = {key: self._value(self._property(nodes, key)) for key in keys}
        others = self._undeclared(nodes, list(declared))
        return ObjectShape(declared, required, others, *_bounds(nodes, "Properties"))

    def _property(self, nodes: list[Node], key: str) -> list[Any]:
        """The schemas that apply to the value of `key`."""
        schemas = []
        for node in nodes:
            patterns = _get(node, "patternProperties", {})
            own = [value for pattern, value in patterns.items() if self._matches(pattern, key)]
            if key in _get(node, "properties", {}):
                own.append(node["properties"][key])
            schemas += own or [_get(node, "additionalProperties", True)]
        return schemas

    def _matches(self, pattern: str, key: str) -> bool:
        try:
            return bool(re.search(pattern, key))
        except re.error:
            self._give_up("patternProperties", f"{pattern[:100]!r} is not supported")
            return False

    def _undeclared(
        self, nodes: list[Node], declared: list[str]
    ) -> list[tuple[ScalarShape | None, int]]:
        """Once an object lists its `properties`, it has other keys only if it says so."""
        stated = _each(nodes, "additionalProperties")
        patterns = [pair for each in _each(nodes, "patternProperties") for pair in each.items()]
        lists_keys = bool(patterns or _each(nodes, "properties"))
        may_add = any(node.get(word) for node in nodes for word in MAY_ADD_KEYS)
        is_open = False not in stated and bool(stated or may_add or not lists_keys)
        if len(patterns) > 1 or any(
            is_open or len(stated) > 1 or any(self._matches(pattern, key) for key in declared)
            for pattern, _ in patterns
        ):
            self._give_up("patternProperties", "may overlap with the object's other keys")

        others: list[tuple[ScalarShape | None, int]] = []
        strings = frozenset({"string"})
        for pattern, schema in patterns:
            if keys := self._scalars([{"pattern": pattern}], strings):
                rest = [n for n in nodes if pattern not in _get(n, "patternProperties", {})]
                others.append((keys, self._value([schema, *_each(rest, "additionalProperties")])))
        names = self._flatten(_each(nodes, "propertyNames"))
        if is_open and (keys := self._scalars(names, strings)):
            others.append((keys if keys.constraints else None, self._value(stated)))
        return others


@cache
def _complaint(grammar: str) -> str:
    return LLMatcher.validate_grammar(grammar, _BYTES)


def _get(node: Node, keyword: str, default: Any = None) -> Any:
    """A keyword's value, unless it is one that JSON Schema does not allow."""
    value = node.get(keyword)
    is_valid = isinstance(value, KEYWORD_TYPES.get(keyword, dict))
    if is_valid and keyword in ("type", "required"):
        names = [value] if isinstance(value, str) else value or []
        is_valid = all(isinstance(n, str) and (keyword == "required" or n in TYPES) for n in names)
    return value if is_valid else default


def _each(nodes: list[Node], keyword: str) -> list[Any]:
    return [value for node in nodes if (value := _get(node, keyword)) is not None]


def _required(nodes: list[Node]) -> list[str]:
    return list(dict.fromkeys(key for each in _each(nodes, "required") for key in each))


def _bounds(nodes: list[Node], noun: str) -> tuple[int, int | None]:
    return max([0, *_each(nodes, f"min{noun}")]), min(_each(nodes, f"max{noun}"), default=None)


def _types(nodes: list[Node]) -> frozenset[str]:
    types = TYPES
    for node in nodes:
        names = _get(node, "type", TYPES)
        own = {names} if isinstance(names, str) else set(names)
        own |= {"integer"} if "number" in own else set()
        own |= {"null"} if node.get("nullable") is True else set()  # OpenAPI's way to say so.
        types &= own
    return types


def _literals(nodes: list[Node]) -> list[Any] | None:
    """The values that every `enum` and `const` allows, or None if there is no such keyword."""
    lists = _each(nodes, "enum") + [[node["const"]] for node in nodes if "const" in node]
    return [v for v in lists[0] if all(v in each for each in lists[1:])] if lists else None


def _items(node: Node) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and the schema of the rest."""
    items = _get(node, "items", True)
    if isinstance(items, list):  # Tuples, before the draft of 2020.
        return items, _get(node, "additionalItems", True)
    return _get(node, "prefixItems", []), items


def _exactly(value: dict[str, Any] | list[Any]) -> Node:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _by_name(root: Node) -> dict[str, Node]:
    """The nodes that have an `$id` or an `$anchor`, by what a `$ref` calls them."""
    named = {}
    pending: list[Any] = [root]
    for node in pending:
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            for keyword, prefix in (("$id", ""), ("$anchor", "#")):
                if isinstance(node.get(keyword), str):
                    named[prefix + node[keyword]] = node
    return named
