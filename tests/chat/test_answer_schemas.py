"""What the JSON Schema of an answer lets a model write."""

import json

import pytest

from inf2serve.errors import RequestError

NAME = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
AGE = {"type": "object", "properties": {"age": {"type": "integer"}}}


@pytest.fixture
def allows(chats):
    def allows(schema, value, **options):
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema} | options}
        text = json.dumps(value)
        return chats("alternating").say(text, response_format=wanted) == {"content": text}

    return allows


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        (NAME, lambda value: value),
        (holding({"type": "array", "items": NAME}), lambda value: {"v": [value]}),
        (holding({"anyOf": [NAME, {"type": "null"}]}), lambda value: {"v": value}),
        ({"$defs": {"n": NAME}, "allOf": [{"$ref": "#/$defs/n"}]}, lambda value: value),
    ],
)
def test_a_model_cannot_invent_keys(allows, schema, place):
    assert allows(schema, place({"name": "Ada"}))
    assert not allows(schema, place({"name": "Ada", "age": 36}))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "object", "properties": {}},
        NAME | {"additionalProperties": True},
        NAME | {"required": ["name", "age"]},
        NAME | {"minProperties": 2},
        {"allOf": [NAME, AGE]},
        NAME | {"anyOf": [AGE]},
        NAME | {"$ref": "#/$defs/age", "$defs": {"age": AGE}},
        {"const": {"name": "Ada", "age": 36}},
        {"type": "object", "propertyNames": {"type": "string"}},  # zod's record.
    ],
)
def test_keys_that_a_schema_provides_for_stay_allowed(allows, schema):
    assert allows(schema, {"name": "Ada", "age": 36})


def test_data_that_looks_like_a_schema_stays_as_it_is(allows):
    assert allows({"const": NAME}, NAME)
    assert allows({"properties": {"properties": AGE}}, {"properties": {"age": 3}})


@pytest.mark.parametrize(
    ("schema", "value", "complaint"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], "uniqueItems"),
        ({"type": "string", "format": "path"}, "/a", "path"),
        ({"type": "string", "pattern": "^(?!b)a"}, "a", "look-around"),
        ({"type": "string", "pattern": r"\ba"}, "a", "lookaround"),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, {"a": 1}, "propertyNames"),
        ({"oneOf": [NAME, AGE]}, {"age": 3}, "oneOf"),
    ],
)
def test_strict_false_passes_over_what_cannot_be_enforced(allows, chats, schema, value, complaint):
    assert allows(holding(schema), {"v": value}, strict=False)
    assert not allows(holding(schema), {"v": 7}, strict=False)
    with pytest.raises(RequestError, match=complaint):
        allows(holding(schema), {"v": value})


def test_strict_false_still_enforces_what_can_be(allows):
    schema = holding({"type": "string", "pattern": "^(?:a|b)$"})
    assert [allows(schema, {"v": each}, strict=False) for each in "ac"] == [True, False]


def test_a_backslash_before_a_b_is_no_word_boundary(allows):
    schema = holding({"type": "string", "pattern": r"^a(\\b)?$"})
    assert [allows(schema, {"v": each}, strict=False) for each in "ac"] == [True, False]


@pytest.mark.parametrize(("kind", "most"), [("number", 1.7976931348623157e308), ("integer", 2**63)])
def test_strict_false_passes_over_the_range_of_a_64_bit_type(allows, kind, most):
    schema = holding({"type": kind, "minimum": -most, "maximum": 9})
    assert [allows(schema, {"v": each}, strict=False) for each in (-5, 10)] == [True, False]
    with pytest.raises(RequestError, match="range"):
        allows(schema, {"v": -5})


def test_a_schema_under_another_type_is_enforced_or_refused(chats):
    say, named = chats("alternating").say, {"json_schema": {"schema": NAME}}
    assert say("{}", response_format={"type": "json_object"} | named) is None
    with pytest.raises(RequestError, match="takes no schema"):
        say("Hi", response_format={"type": "text"} | named)
