import copy
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, NewType, TypeVar

import httpx
import pytest
from langchain_core.language_models import BaseChatModel
from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from typing_extensions import TypeAliasType, TypedDict

from schemakit import Engine, Live, SchemaComposer, SchemaError, StateSchema, UpdateError
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.infer import Inference
from tests.schema.threads import Thread, state_of

T = TypeVar("T")


class Account(StateSchema):
    name: str = "a"
    token: Annotated[str, Live]
    key: SecretStr | None = None
    lock: Annotated[Any, Live] = None


@pytest.mark.parametrize(
    "show",
    [
        repr,
        str,
        dict,
        pickle.dumps,
        Account.model_dump_json,
        lambda state: state.model_dump(include={"token", "key"}, serialize_as_any=True),
        lambda state: TypeAdapter(Any).dump_python([state]),
        lambda state: state._repr_html_(),
        lambda state: list(state.__rich_repr__()),
    ],
)
def test_a_live_value_is_never_shown(show):
    live = {"token": "hush", "key": "hush", "lock": threading.Lock()}
    states = [Account(**live)]
    Thread(Account).write(states.append, context=live)
    assert [state.token for state in states] == ["hush", "hush"]
    assert not [shown for state in states if "hush" in (shown := str(show(state))) or "Secret" in shown]


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_a_live_field_is_in_no_json_schema(mode):
    schema = Account.model_json_schema(mode=mode)
    assert (set(schema["properties"]), schema.get("required", [])) == ({"name"}, [])


def test_a_deep_copy_shares_the_live_values():
    state = Account(token="t", lock=threading.Lock())
    assert copy.deepcopy(state).lock is state.model_copy(deep=True).lock is state.lock


@pytest.mark.parametrize(
    "annotation",
    [
        SecretStr,
        SecretBytes | None,
        Secret[str],
        NewType("Token", SecretStr),
        TypeAliasType("Token", SecretStr),
        Annotated[str, Live] | None,
        TypeAliasType("Token", Annotated[str, Live]),
        TypeAliasType("Supplied", Annotated[T, Live], type_params=(T,))[str],
    ],
)
def test_a_field_is_live_however_it_is_spelled(annotation):
    state, seen = state_of(annotation), []
    thread = Thread(state)
    assert thread.write(lambda state: seen.append(state.x), input={"x": "hush"}) == {}
    assert seen == [state(x="hush").x]
    assert state(x="hush").model_dump() == {}
    assert b"hush" not in thread.database.serialize()


class Login(BaseModel):
    password: SecretStr


@dataclass
class Vault:
    token: Annotated[str, Live]


class Keys(TypedDict):
    key: SecretBytes


class Pair(NamedTuple):
    login: Login


@pytest.mark.parametrize(
    "annotation",
    [Login, Vault, Keys, Pair, Account, list[SecretStr], dict[str, Login | None], list[Annotated[str, Live]]],
)
def test_a_secret_inside_a_stored_value_is_refused_when_the_class_is_defined(annotation):
    with pytest.raises(SchemaError, match=r"S\.x.*Live"):
        state_of(annotation)
    assert state_of(Annotated[annotation, Live]).output_model().model_fields == {}


@pytest.mark.parametrize(
    "annotation", [httpx.Client, list[httpx.Client] | None, BaseChatModel, Engine, Callable[[], int], type[int]]
)
def test_a_type_with_no_stored_form_is_refused_only_when_a_value_of_it_is_dumped(annotation):
    with pytest.raises(Misfit, match=r"Client cannot be stored.*Live"), httpx.Client() as client:
        Inference().shape(annotation).dump([client])


@pytest.mark.parametrize("value", [threading.Lock(), SecretStr("hush"), print, Login(password="hush")])
def test_a_value_that_cannot_be_stored_is_refused_at_the_write(value):
    thread = Thread(state_of(dict[str, Any], {}))
    with pytest.raises(UpdateError, match=r"'node0'.*x\.a\[0\].*Live"):
        thread.write({"x": {"a": [value]}})
    assert thread.write({"x": {"a": 1}}) == {"x": {"a": 1}}


def test_a_subclass_cannot_turn_a_live_field_into_a_stored_one():
    with pytest.raises(SchemaError, match="'token' is Live in Account"):

        class Careless(Account):
            token: str = "default"


def test_a_conflict_shows_no_live_default():
    composer = (
        SchemaComposer("C").add_field("k", Annotated[str, Live], default="hush").add_field("k", str, default="shh")
    )
    with pytest.raises(SchemaError, match="'k'") as refused:
        composer.build()
    assert "hush" not in str(refused.value)


def test_a_validation_error_shows_no_live_value():
    with pytest.raises(ValidationError, match="token") as refused:
        Account(key="hush")
    assert "hush" not in str(refused.value)
