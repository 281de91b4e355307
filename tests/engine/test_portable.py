import copy
import datetime
import enum
import functools
import json
from typing import Annotated, Any, Literal

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis_jsonschema import from_schema
from jsonschema import Draft202012Validator, validators
from langchain_core.messages import HumanMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from pydantic import BaseModel, ConfigDict, Field, RootModel, create_model

from schemakit.engine.tool_schema.portable import check_tool_name, portable
from schemakit.errors import SchemaError
from tests.providers.mock import schema_problems

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    name: str
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str
    tricks: dict[str, int]


class Fish(BaseModel):
    kind: Literal["fish"]
    name: int


class Options(BaseModel):
    depth: int
    tags: list[str] = Field(default_factory=list)


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []


class Sum(BaseModel):
    left: "Sum | Cat | int"
    right: "Sum | None" = None


class Headers(BaseModel):
    dashed: str = Field(alias="content-type")
    content_type: int = 0
    size: dict[str, int] = Field(alias="größe")
    name: str = Field("", alias="名前")


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    known: int


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def model_of(annotation, default=...):
    return create_model("Arguments", x=(annotation, default))


def form_of(annotation, default=...):
    return portable("tool", model_of(annotation, default).model_json_schema())


def field_of(annotation, default=...):
    return form_of(annotation, default).schema["properties"]["x"]


def record(required=(), **fields):
    return {"type": "object", "properties": fields, **({"required": list(required)} if required else {})}


def array(items):
    return {"type": "array", "items": items}


@pytest.mark.parametrize("name", ["search", "_private", "read-file", "Answer2", "a" * 64])
def test_a_name_that_every_provider_takes_passes(name):
    assert check_tool_name(name) is None


@pytest.mark.parametrize("name", ["", "<lambda>", "files.read", "2fa", "-x", "größe", "a" * 65, "a\n", "Page[int]"])
def test_a_refused_name_comes_with_one_that_passes(name):
    with pytest.raises(SchemaError, match="1 to 64 ASCII letters") as caught:
        check_tool_name(name)
    check_tool_name(str(caught.value).split("'")[-2])


def test_an_ordinary_schema_passes_through_and_its_arguments_are_not_touched():
    class Search(BaseModel):
        """Search the index."""

        query: str = Field(description="What to find.")
        colour: Colour | None = None

    form, args = portable("search", Search.model_json_schema()), {"query": "a"}
    assert form.schema == {
        "type": "object",
        "description": "Search the index.",
        "properties": {
            "query": {"type": "string", "description": "What to find."},
            "colour": {"anyOf": [{"type": "string", "enum": ["red", "blue"]}, NULL], "default": None},
        },
        "required": ["query"],
    }
    assert form.express(args) is args and form.restore(args) is args


@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {**record(), "additionalProperties": False}])
def test_a_tool_without_arguments_has_an_empty_object(schema):
    assert portable("tool", schema).schema == record()


@pytest.mark.parametrize(("key", "amount"), [("anyOf", "at least one"), ("oneOf", "exactly one")])
def test_required_only_combinators_become_a_sentence_at_any_depth(key, amount):
    either = {**record(a=STRING, b=STRING), key: [{"required": ["a"]}, {"required": ["b"]}]}
    nested = record(x=array({"anyOf": [either, record(c=STRING)]}))
    sentence = f"Give {amount} of: 'a' or 'b'."

    assert portable("tool", either).schema == {**record(a=STRING, b=STRING), "description": sentence}
    assert sentence in portable("tool", nested).schema["properties"]["x"]["items"]["description"]


def test_root_combinators_become_one_object():
    parts = [record(["a"], a=STRING), record(["b"], b=INTEGER)]
    either = portable("tool", {"oneOf": parts}).schema

    assert portable("tool", {"allOf": parts}).schema == record(["a", "b"], a=STRING, b=INTEGER)
    assert either.keys() == {"type", "properties", "description"}
    assert "(1) needs 'a'. (2) needs 'b'." in either["description"]


def test_a_const_is_an_enum_and_other_enums_are_described():
    assert field_of(Literal["a"]) == {"type": "string", "enum": ["a"]}
    assert field_of(Literal[1, 2]) == {"type": "integer", "description": "One of: 1, 2."}


def test_bounds_are_repeated_in_the_description():
    field = field_of(Annotated[int, Field(ge=1, lt=10, description="Pages.")])
    assert (field["minimum"], "exclusiveMaximum" in field) == (1, False)
    assert sorted(field["description"].splitlines()) == ["At least 1.", "Less than 10.", "Pages."]


@pytest.mark.parametrize(
    ("rule", "sentence"),
    [
        ({"pattern": r"\d+"}, r"Pattern: \d+"),
        ({"maxLength": 5000}, "Length at most 5000."),
        ({"format": "uri"}, "Format: uri."),
        ({"not": {"const": "a"}}, 'Must not match {"const":"a"}.'),
        ({"if": {"const": "a"}, "then": False}, 'Must also match {"if":{"const":"a"},"then":false}.'),
    ],
)
def test_a_rule_that_is_taken_out_is_described(rule, sentence):
    assert portable("tool", record(x=STRING | rule)).schema == record(x={**STRING, "description": sentence})


def test_a_tuple_has_items_and_takes_a_quoted_number():
    form = form_of(tuple[int, str])
    field = form.schema["properties"]["x"]

    assert field["items"] == {"anyOf": [INTEGER, STRING]}
    assert 'In this order: {"type":"integer"}, {"type":"string"}.' in field["description"]
    assert form.restore({"x": ["1", "2"]}) == {"x": [1, "2"]}


def test_a_union_of_objects_in_an_array_is_one_object_with_a_tag():
    items = field_of(list[Pet])["items"]
    assert items["properties"]["kind"] == {"type": "string", "enum": ["cat", "dog"]}
    assert items["required"] == ["kind", "name"]
    assert "Cat: 'kind' is \"cat\"; needs 'name'; may have 'lives'." in items["description"]


def test_a_union_of_objects_in_a_field_stays_a_union():
    assert [list(branch["properties"]) for branch in field_of(Cat | Options)["anyOf"]] == [
        ["kind", "name", "lives"],
        ["depth", "tags"],
    ]


def test_the_null_default_of_an_optional_nested_field_means_leaving_it_out():
    form = form_of(Options)
    assert form.schema["properties"]["x"]["properties"]["tags"]["default"] is None
    assert form.restore({"x": {"depth": 1, "tags": None}}) == {"x": {"depth": 1}}


def test_a_default_is_shown_in_the_portable_form_and_as_valid_json():
    assert field_of(dict[str, int], {"a": 1})["default"] == [{"key": "a", "value": 1}]
    assert field_of(float, float("inf"))["default"] is None


@pytest.mark.parametrize(
    ("annotation", "value", "sent"),
    [
        (dict[str, int], {"a": 1}, [{"key": "a", "value": 1}]),
        (dict[str, Any], {"a": [1]}, '{"a":[1]}'),
        (list[Any], [1, "a"], '[1,"a"]'),
        (Any, "12", "12"),
        (Any, [12], {"as_json": "[12]"}),
        (dict[str, int] | list[int], {}, "{}"),
        (str | dict[str, Any], "{}", "{}"),
        (list[Options | str], ["a"], [{"item": "a"}]),
        (Tree, {"label": "a", "children": [{"label": "b"}]}, {"label": "a", "children": ['{"label":"b"}']}),
        (Headers, {"content-type": "a", "größe": {}, "名前": "b"}, {"content_type_2": "a", "groe": [], "field": "b"}),
    ],
)
def test_what_a_provider_would_lose_travels_in_another_form(annotation, value, sent):
    form = form_of(annotation)
    assert form.express({"x": value}) == {"x": sent}
    assert form.restore({"x": sent}) == form.restore({"x": value}) == {"x": value}


def test_a_value_that_looks_like_the_wrapper_survives():
    form, args = form_of(Any), {"x": {"as_json": "1"}}
    assert form.restore(form.express(args)) == args


def test_a_recursive_model_is_spelled_out_once():
    schema = portable("tool", Tree.model_json_schema()).schema
    assert "#/$defs/Tree" in schema["properties"]["children"]["items"]["description"]
    assert schema["description"].count("The schema #/$defs/Tree is") == 1


def test_models_that_all_refer_to_each_other_stay_small():
    links = {f"m{number}": {"$ref": f"#/$defs/m{number}"} for number in range(12)}
    schema = portable("tool", {**record(**links), "$defs": dict.fromkeys(links, record(**links))}).schema
    assert schema_problems(schema) == []
    assert len(json.dumps(schema)) < 100_000  # Unfolded in full, it has 12! paths.


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (array(STRING), "the root .* must be an object"),
        ({"$ref": "#"}, "the root .* must be an object"),
        (record(a=array({"$ref": "#/$defs/Gone"})), r"properties\.a\.items .* points at no schema"),
        (record(a={"$ref": "other.json"}), r"properties\.a .* not a path in this schema"),
        (record(a={"type": "strin"}), r"properties\.a\.type .* Did you mean 'string'"),
        (record(a="string"), r"properties\.a .* not a JSON schema"),
        (record(a={**STRING, "required": True}), r"properties\.a\.required .* must be a list"),
        (record(a={**STRING, "maxLength": "5"}), r"properties\.a\.maxLength .* must be a number"),
    ],
)
def test_what_cannot_be_made_portable_is_reported_with_its_path(schema, message):
    with pytest.raises(SchemaError, match=f"tool 'look', at {message}"):
        portable("look", schema)


def deep(levels):
    return record(["x"], x=deep(levels - 1)) if levels else INTEGER


ANNOTATIONS = [
    *(Any, Any | None, list[Any], dict[str, Any], dict[str, Any] | None, str | dict[str, Any], list[dict[str, Any]]),
    *(dict[str, int], dict[Colour, list[Pet]], dict[str, dict[str, int | None]], dict[str, int] | list[int]),
    *(Literal[1, 2], Literal["a", 1, None], list[Colour | None], int | str | None, str | list[str] | None),
    *(tuple[int, str], tuple[float, float], tuple[str, Cat], tuple[int, Any], tuple[int, ...], tuple[()], set[int]),
    *(Pet, Pet | None, Cat | Options, list[Pet], list[Cat | Fish | str], list[Cat | None], list[list[Cat | Fish]]),
    *(list[int | list[int]], Options, Headers, list[Headers], Open, create_model("Empty"), datetime.date),
    Annotated[float, Field(gt=0, le=1)] | None,
]
MODELS = [*map(model_of, ANNOTATIONS), Headers, RootModel[Pet], RootModel[dict[str, int]]]
RAW = [
    {**record(a=STRING, b=INTEGER), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"anyOf": [record(["a"], a=STRING), record(["a", "b"], a=INTEGER, b={"type": "object"})]},
    {"allOf": [record(["a"], a={"type": "number"}), record(a={"type": "integer", "minimum": 0}, b=True)]},
    {**record(a=STRING), "anyOf": [{"required": ["a"]}, record(["b"], b=INTEGER)]},
    {**record(a=STRING, never=False), "required": ["a", "undeclared"]},
    {"type": "object", "additionalProperties": True},
    record(["x"], x={"type": ["string", "integer", "null"], "minimum": 3, "maxLength": 2}),
    record(["x"], x={"type": ["object", "array"], "properties": {"$ref": STRING}, "items": INTEGER}),
    record(["x"], x={"enum": [1, 1.5, "a", None, [1], {"a": 1}]}, y={"type": "integer", "enum": [1.0, 2]}),
    record(["x"], x={"anyOf": [{"not": {}}, STRING]}, y={"minimum": 1}),
    record(["x"], x={"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": False}),
    record(["x"], x={"type": "array", "items": [INTEGER, STRING], "additionalItems": NULL})
    | {"$schema": "http://json-schema.org/draft-07/schema#"},
    record(["b"], a=record(n=INTEGER), b={"$ref": "#/properties/a"}),
    record(**{"a b": STRING, "a-b": INTEGER, "": STRING, "1": STRING, "a" * 70: INTEGER}),
    DEEP := deep(12),
]
cats = st.fixed_dictionaries({"kind": st.just("cat"), "name": st.text()})
trees = st.recursive(
    st.fixed_dictionaries({"label": st.text()}),
    lambda inner: st.fixed_dictionaries({"label": st.text(), "children": st.lists(inner, max_size=2)}),
    max_leaves=4,
)
sums = st.recursive(
    st.fixed_dictionaries({"left": cats | st.integers()}),
    lambda inner: st.fixed_dictionaries({"left": inner, "right": st.none() | inner}),
    max_leaves=4,
)
RECURSIVE = {Tree: trees, Sum: sums}
SOURCES = [*MODELS, *RECURSIVE, *RAW]

every_source = pytest.mark.parametrize("source", SOURCES, ids=map(str, range(len(SOURCES))))
quick = settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def schema_of(source):
    return source if isinstance(source, dict) else source.model_json_schema()


def as_draft_7(schema):
    """The generator reads draft 7, which spells `prefixItems` as `items`."""
    return json.loads(json.dumps(schema).replace('"prefixItems"', '"items"'), object_hook=closed)


def closed(node):
    """Keep the generator from spending its examples on fields that a model ignores."""
    return {"additionalProperties": False, **node} if "title" in node and "properties" in node else node


def values_of(source):
    if source is DEEP:  # The generator takes seconds to read this one.
        return st.integers().map(lambda value: functools.reduce(lambda inner, _: {"x": inner}, range(12), value))
    is_recursive = isinstance(source, type) and source in RECURSIVE
    return RECURSIVE[source] if is_recursive else from_schema(as_draft_7(schema_of(source)))


@every_source
def test_every_value_of_the_original_can_be_sent_and_arrives_equal(source):
    original = schema_of(source)
    before = copy.deepcopy(original)
    form = portable("tool", original)
    assert original == before
    assert schema_problems(form.schema) == []

    @quick
    @given(values_of(source))
    def check(args):
        assert validators.validator_for(original)(original).is_valid(args)
        sent = json.loads(json.dumps(form.express(args)))
        Draft202012Validator(form.schema).validate(sent)
        # As text, since Python takes 1, 1.0 and True for equal.
        assert json.dumps(form.restore(sent)) == json.dumps(form.restore(args)) == json.dumps(args)

    check()


FORMS = [portable("tool", schema_of(source)) for source in SOURCES]
keys = st.sampled_from(["x", "key", "value", "item", "as_json", "arguments", "tricks", "children", "left", "groe"])
garbage = st.recursive(
    st.sampled_from([None, True, 1, "", "{", "[]", '{"x":1}', "[" * 5000, "9" * 5000]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=6,
)


@settings(quick, max_examples=60)
@given(keys, garbage)
def test_restore_never_raises_or_changes_its_input(key, value):
    args = {"x": value, key: value} if key != "arguments" else {key: value}
    before = copy.deepcopy(args)
    assert all(isinstance(form.restore(args), dict) for form in FORMS)
    assert args == before


@pytest.fixture(scope="module")
def gemini():
    """The parameters in the request that Gemini's adapter builds, which needs no connection."""
    model = ChatGoogleGenerativeAI(model="gemini-2.5-flash", api_key="unused")

    def parameters(schema):
        tool = {"type": "function", "function": {"name": "tool", "description": "A tool.", "parameters": schema}}
        request = model._prepare_request([HumanMessage("Hi")], **model.bind_tools([tool]).kwargs)
        found = request["config"].tools[0].function_declarations[0].parameters
        return found.model_dump(mode="json", by_alias=True, exclude_none=True)

    return parameters


def outline(schema, path=""):
    """The path of every field and container."""
    kind = schema.get("type", "").lower()
    found = {f"{path}:{kind}"} if kind in ("object", "array") else set()
    for name, field in schema.get("properties", {}).items():
        found |= {f"{path}.{name}"} | outline(field, f"{path}.{name}")
    for branch in schema.get("anyOf", []):
        found |= outline(branch, path)
    return found | (outline(schema["items"], f"{path}[]") if "items" in schema else set())


@every_source
def test_gemini_is_shown_every_field(gemini, source, caplog):
    schema = portable("tool", schema_of(source)).schema
    assert outline(gemini(schema)) == outline(schema)
    assert caplog.messages == []


def test_gemini_is_shown_tags_rules_and_what_is_optional(gemini):
    class Arguments(BaseModel):
        pets: list[Pet]
        options: Options
        limit: int | None = Field(None, ge=1, description="How many.")

    fields = gemini(portable("tool", Arguments.model_json_schema()).schema)["properties"]
    assert fields["pets"]["items"]["properties"]["kind"]["enum"] == ["cat", "dog"]
    assert fields["options"]["required"] == ["depth"]
    assert fields["limit"] == {"type": "INTEGER", "nullable": True, "description": "How many.\nAt least 1."}
