import pytest
from pydantic import BaseModel, field_validator

from pharia_skill import ChatParams, CsiError, FinishReason, Message
from pharia_skill.testing import ScriptedCsi


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def _is_even(cls, number):
        if number % 2:
            raise ValueError("it must be even")
        return number


def test_the_class_is_the_response_format():
    csi = ScriptedCsi('{"number": 2}')
    assert csi.extract("default", [], Even, ChatParams(max_tokens=9)) == Even(number=2)
    params = csi.requests[0].params
    assert params.response_format.schema["properties"]["number"]["type"] == "integer"
    assert params.max_tokens == 9


def test_a_validators_objection_is_shown_to_the_model():
    csi, messages = ScriptedCsi('{"number": 3}', Even(number=4)), [Message.user("A number?")]
    assert csi.extract("default", messages, Even).number == 4
    _, rejected, objection = csi.requests[1].messages
    assert rejected == Message.assistant('{"number": 3}')
    assert "number: Value error, it must be even" in objection.content
    assert len(messages) == 1


def test_attempts_are_bounded():
    with pytest.raises(CsiError, match=r"No valid Even in 2 attempts.*must be even"):
        ScriptedCsi(*['{"number": 3}'] * 2).extract("default", [], Even, max_attempts=2)


def test_a_reply_that_was_cut_off_is_never_an_instance():
    with pytest.raises(CsiError, match="Raise max_tokens"):
        ScriptedCsi(['{"number": 2}', FinishReason.LENGTH]).extract("default", [], Even)


def test_the_output_must_be_a_pydantic_class():
    with pytest.raises(TypeError, match="BaseModel"):
        ScriptedCsi().extract("default", [], dict)
