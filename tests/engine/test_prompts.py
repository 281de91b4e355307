import pytest

from schemakit import Agent, Engine, LLMState, SchemaError, UpdateError
from schemakit.testing import ScriptedModel


class Shop(LLMState):
    item: str = "{tea}"
    price: float = 2.5
    sizes: list[str] = ["small"]


def prompt_of(system):
    model = ScriptedModel(["Done."])
    Agent(Engine(model, system=system), state=Shop).run("Go.")
    return model.prompts[0][0].content


@pytest.mark.parametrize(
    "text",
    [
        'Reply {"a": {"b": 1}}.',
        "{}",
        "{0}",
        "a { b",
        "b } a",
        "{ item }",
        "{id: 1}",
        '{name:"x"}',
        "{kind: string}",
        r"\d{2,3}",
    ],
)
def test_braces_that_cannot_be_a_field_are_text(text):
    assert prompt_of(text + " {item}") == text + " {tea}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ('{"item": "{item}", "about": {"price": {price}}}', '{"item": "{tea}", "about": {"price": 2.5}}'),
        ('{{"a": {{"b": {price}}}}} {{item}} {{{item}}}', '{"a": {"b": 2.5}} {item} {{tea}}'),
        ("{price:.2f}|{price: .1f}|{item!r:>8}|{sizes[0]}|{price.real}", "2.50| 2.5| '{tea}'|small|2.5"),
    ],
)
def test_fields_and_doubled_braces_work_among_them(template, expected):
    assert prompt_of(template) == expected


def test_a_misspelt_field_is_still_refused():
    with pytest.raises(SchemaError, match="Did you mean 'item'"):
        prompt_of('{"a": 1} {itme}')


def test_a_function_must_give_text_or_a_system_message():
    with pytest.raises(UpdateError, match="must give a string or a SystemMessage, not a dict"):
        prompt_of(lambda state: {"text": "Hi"})
