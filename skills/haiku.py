"""The smallest useful skill: one model call, with a typed input and output."""

from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, Message, skill


class Input(BaseModel):
    topic: str = Field(min_length=1, examples=["autumn rain"])


class Output(BaseModel):
    haiku: str


@skill
def haiku(csi: Csi, input: Input) -> Output:
    """Write a haiku about a topic."""
    messages = [Message.user(f"Write a haiku about {input.topic}.")]
    response = csi.chat("default", messages, ChatParams(max_tokens=48))
    return Output(haiku=(response.message.content or "").strip())
