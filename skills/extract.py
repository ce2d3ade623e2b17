"""Structured output: a pydantic class goes in, and an instance of it comes out."""

from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, Message, skill


class Input(BaseModel):
    text: str = Field(
        min_length=1, examples=["Ada Lovelace, 36, is a mathematician who lives in London."]
    )


class Person(BaseModel):
    name: str = Field(max_length=80)
    age: int | None = Field(ge=0, le=130)
    occupation: str | None = Field(max_length=80)
    city: str | None = Field(max_length=80)


@skill
def extract(csi: Csi, input: Input) -> Person:
    """Pull the facts about a person out of a text."""
    messages = [Message.user(f"Extract the person from this text:\n\n{input.text}")]
    return csi.extract("default", messages, Person, ChatParams(max_tokens=256))
