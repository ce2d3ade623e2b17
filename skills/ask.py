"""Retrieval-augmented answers. Add the documents first:

pharia-host index add examples/island skills/documents
"""

from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, IndexPath, Message, skill

INDEX = IndexPath("examples", "island", "default")
# Below this similarity a passage is about something else, and would only invite a guess.
MIN_SCORE = 0.25


class Input(BaseModel):
    question: str = Field(min_length=1, examples=["How many steps does the lighthouse have?"])


class Output(BaseModel):
    answer: str | None = Field(description="Null if no document is about the question.")
    sources: list[str]


@skill
def ask(csi: Csi, input: Input) -> Output:
    """Answer a question about the island of Skarvholm from its documents."""
    hits = csi.search(INDEX, input.question, max_results=2, min_score=MIN_SCORE)
    if not hits:
        return Output(answer=None, sources=[])
    passages = "\n\n".join(hit.content for hit in hits)
    messages = [
        Message.system("Answer in one sentence, using only the text that you are given."),
        Message.user(f"{passages}\n\nQuestion: {input.question}"),
    ]
    response = csi.chat("default", messages, ChatParams(max_tokens=64, temperature=0))
    return Output(
        answer=(response.message.content or "").strip(),
        sources=list(dict.fromkeys(hit.document_path.name for hit in hits)),
    )
