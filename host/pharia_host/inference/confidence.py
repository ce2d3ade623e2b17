"""The probability that a model gave to each value of its reply, before any mask."""

import math
import re

from pharia_skill.csi.inference import Assessment, Distribution

from ..constraints.json.cursor import JsonCursor
from .closing import Point, ReplyCloser
from .draft import JsonPart, ReplyDraft

ALTERNATIVES = 5
"""The top logprobs that are needed, to add up the tokens that would have ended a value alike."""

_MORE_OF_A_NUMBER = re.compile(rb"[0-9.eE]")


def assess(
    draft: ReplyDraft, closer: ReplyCloser | None, end: Point | None, *, confidence: bool
) -> Assessment:
    """Which values were closed, if the reply was at `end`, and how sure the model was of each."""
    closed = closer.changed(draft, end) if closer else []
    return Assessment(_confidences(draft, end, closed) if confidence else {}, closed)


def _confidences(draft: ReplyDraft, end: Point | None, closed: list[str]) -> dict[str, float]:
    """The probability of each value, by its JSON pointer.

    What was `closed` has 0, since the model did not write it. A value without logprobs has none.
    """
    texts = [(part, part.cursor.text, len(part.cursor.text)) for part in draft.parts]
    if end:
        texts[end.part :] = [(draft.parts[end.part], end.text(draft), end.length)]
    found = {}
    for part, text, written in texts:
        # The line break ends a number that stands alone.
        values = JsonCursor(part.cursor.shape).feed(text + "\n")
        for value in values if draft.tokens[part.first].logprobs or not written else ():
            if not value.place.parent and text[value.start] in "[{":
                continue
            pointer = part.pointer + value.place.pointer
            if value.end > written or any(f"{own}/".startswith(f"{pointer}/") for own in closed):
                found[pointer] = 0.0
            elif not math.isnan(logprob := logprob_of(draft, part, value.start, value.end)):
                found[pointer] = math.exp(logprob)
    return found


def logprob_of(draft: ReplyDraft, part: JsonPart, start: int, end: int) -> float:
    """The logprob of the value in a stretch of a part. Tokens that the grammar forced count too."""
    # Only the next token says that a number has ended.
    numbers = draft.tokens_of(part, start, end + part.cursor.text[end - 1].isdigit())
    # Where digits take no space before them, it is that space which chooses a number over null.
    if part.offset is not None and numbers.start and draft.tokens[numbers.start - 1].text == " ":
        numbers = range(numbers.start - 1, numbers.stop)
    rows = [draft.tokens[number].logprobs for number in numbers]
    logprobs = [row.sampled.logprob if row else math.nan for row in rows]
    if part.offset is not None and rows and rows[-1]:
        beyond = draft.text[part.offset + end : draft.end_of(numbers.stop)]
        logprobs[-1] = _ending_alike(rows[-1], beyond.encode())
    return sum(logprobs)


def _ending_alike(row: Distribution, beyond: bytes) -> float:
    """A value's last token may also hold what follows, such as a comma, which is no part of it."""
    own = row.sampled.token.removesuffix(beyond)
    others = [
        other.logprob
        for other in row.top[:ALTERNATIVES]
        if other.token != row.sampled.token
        and other.token.startswith(own)
        and not _MORE_OF_A_NUMBER.match(other.token, len(own))
    ]
    total = sum(map(math.exp, [row.sampled.logprob, *others]))
    return min(math.log(total), 0.0) if total else -math.inf
