"""Telling which of some languages a text is in."""

from typing import TYPE_CHECKING

from pharia_skill.csi.language import Language, SelectLanguageRequest

from ..caller import Caller
from ..calls.operation import HostOperation, needs_no_grant
from ..workers.pool import Workers

if TYPE_CHECKING:
    import lingua

# How far the best language must lead the next, from 0 to 1. PhariaEngine uses the same.
_MINIMUM_LEAD = 0.5
# More text than this does not change the detector's mind.
_SAMPLE_CHARACTERS = 20_000
_SAMPLE_PIECES = 20
# A language's full model takes about 40 MB and half a second to load, and its trigrams 1 MB.
_FULL_MODELS = 4
_PLAUSIBLE = 0.001


async def select_language(
    request: SelectLanguageRequest, workers: Workers, caller: Caller
) -> Language | None:
    """`None` if the text is unclear. The detector holds the GIL, so it always runs in a worker."""
    if not request.languages:
        return None
    text, candidates = _sample(request.text), frozenset(request.languages)
    return await workers.run("Detecting the language", _detect, text, candidates, caller=caller)


def _detect(text: str, candidates: frozenset[Language]) -> Language | None:
    """Among many candidates, trigrams pick the few whose full models then decide."""
    import lingua

    text = text.encode(errors="replace").decode()
    codes = {lingua.IsoCode639_3.from_str(language.value) for language in candidates}
    builder = lingua.LanguageDetectorBuilder.from_iso_codes_639_3(*codes)
    if len(codes) > _FULL_MODELS:
        ranked = builder.with_low_accuracy_mode().build().compute_language_confidence_values(text)
        likely = [one.language for one in ranked[:_FULL_MODELS] if one.value >= _PLAUSIBLE]
        if len(likely) < 2:
            return _named(likely[0]) if likely else None
        builder = lingua.LanguageDetectorBuilder.from_languages(*likely)
    found = builder.with_minimum_relative_distance(_MINIMUM_LEAD).build().detect_language_of(text)
    return None if found is None else _named(found)


def _named(language: "lingua.Language") -> Language:
    return Language(language.iso_code_639_3.name.lower())


def _sample(text: str) -> str:
    """Pieces from all over a long text, so that a foreign preface does not decide."""
    if len(text) <= _SAMPLE_CHARACTERS:
        return text
    step, length = len(text) // _SAMPLE_PIECES, _SAMPLE_CHARACTERS // _SAMPLE_PIECES
    return " ".join(text[start : start + length] for start in range(0, len(text), step))


OPERATIONS: list[HostOperation[Workers]] = [
    HostOperation(
        "select_language",
        lambda workers, call, r: select_language(r, workers, call.caller),
        "models",
        needs_no_grant,
        in_turn=True,
    )
]
