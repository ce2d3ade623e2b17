"""Retrieval-augmented answers that cite their source. Add the documents first:

pharia-host index add examples/island skills/documents
"""

import re

from pydantic import BaseModel, Field

from pharia_skill import ChatParams, Csi, IndexPath, Message, Quote, skill

INDEX = IndexPath("examples", "island", "default")
INSTRUCTIONS = "Answer in one sentence, using only the text that you are given."
# Below this score a passage is about something else, and would only invite a guess.
MIN_SCORE = 0.15


class Input(BaseModel):
    question: str = Field(min_length=1, examples=["How many steps does the lighthouse have?"])


class Evidence(BaseModel):
    answer: Quote


class Citation(BaseModel):
    document: str
    quote: str = Field(description="Word for word as the document has it.")


class Output(BaseModel):
    answer: str | None = Field(description="Null if no document is about the question.")
    sources: list[str]
    citations: list[Citation] = []


@skill
def ask(csi: Csi, input: Input) -> Output:
    """Answer a question about the island of Skarvholm from its documents."""
    hits = csi.search(INDEX, input.question, max_results=2, min_score=MIN_SCORE, mode="hybrid")
    if not hits:
        return Output(answer=None, sources=[])
    passages = [hit.content for hit in hits]
    question = Message.user("\n\n".join([*passages, f"Question: {input.question}"]))
    params = ChatParams(max_tokens=96, temperature=0)
    reply = csi.chat("default", [Message.system(INSTRUCTIONS), question], params).message
    # A `Quote` can only be copied from `source`, so the model cannot make a citation up.
    quote = csi.extract(
        "default", [question], Evidence, params, source=passages, on_limit="close"
    ).answer
    cited = hits[quote.source or 0]
    sentence = sentence_around(cited.content, quote.start or 0, quote.end or 0)
    return Output(
        answer=(reply.content or "").strip(),
        sources=list(dict.fromkeys(hit.document_path.name for hit in hits)),
        citations=[Citation(document=cited.document_path.name, quote=sentence)],
    )


def sentence_around(text: str, start: int, end: int) -> str:
    breaks = [0, *(gap.end() for gap in re.finditer(r"[.!?]\s+|\n\n", text)), len(text)]
    first = max(place for place in breaks if place <= start)
    return text[first : min(place for place in breaks if place >= end)].strip()
