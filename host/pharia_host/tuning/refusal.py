"""Refuses a skill whose models or schemas are not those that its tuning learnt with.

What it has learnt would not hold, and nor would its scorecard.
"""

import logging
from pathlib import Path

from ..calls.call import Call, Interrupted
from ..engine.jobs import Adapter, AdapterRefused
from ..errors import Forbidden, InvalidRequest, NotFound
from ..inference.embedding import same_embedder
from ..inference.service import Inference
from .format import Base, TunedCall, Tuning
from .signature import Request, signature_of, whole_of

log = logging.getLogger(__name__)

EMBEDDER = "embedding"


class TuningRefused(Interrupted):
    """The skill cannot catch this, or it might go on as if it were tuned."""

    kind = "skill"
    public = True


async def base_model(inference: Inference, alias: str) -> Base:
    return Base(source=_source(inference, alias), fingerprint=await inference.fingerprint(alias))


async def base_embedder(inference: Inference) -> Base:
    fingerprint = await inference.embedding_fingerprint(EMBEDDER)
    return Base(source=_source(inference, EMBEDDER), fingerprint=fingerprint)


def _source(inference: Inference, alias: str) -> str:
    """A tuning is published, so it names no place on this machine."""
    source = inference.source(alias)
    return Path(source).name if Path(source).expanduser().is_absolute() else source


def adapter_of(tuned: TunedCall) -> Adapter | None:
    if tuned.adapter and "adapter" not in tuned.memo:
        tuned.memo["adapter"] = Adapter.of(tuned.adapter)
    return tuned.memo.get("adapter")


async def check_models(inference: Inference, call: Call) -> None:
    """Before the skill runs, so that it cannot act and then be refused."""
    for tuned in call.tuning.calls if isinstance(call.tuning, Tuning) else ():
        try:
            if tuned.embedder:
                call.grants.require_model(EMBEDDER)
                now = await base_embedder(inference)
                if not same_embedder(tuned.embedder.fingerprint, now.fingerprint):
                    raise _other_model(tuned, EMBEDDER, tuned.embedder, now)
            if tuned.needs_model and tuned.model:
                call.grants.require_model(tuned.signature.model)
                await _check_language_model(inference, tuned, tuned.model)
        except (AdapterRefused, Forbidden, InvalidRequest, NotFound) as error:
            raise TuningRefused(
                f"The skill is refused, since its tuning of {tuned.signature} cannot be used. "
                f"{error}"
            ) from None


async def _check_language_model(inference: Inference, tuned: TunedCall, then: Base) -> None:
    if tuned.memo.get("accepted by") is inference:
        return
    alias = tuned.signature.model
    if adapter := adapter_of(tuned):
        await inference.check_adapter(alias, adapter)
    now = await base_model(inference, alias)
    # A remote model has no fingerprint, and is known only by its name.
    by_weights = then.fingerprint and now.fingerprint
    if now.fingerprint != then.fingerprint if by_weights else now.source != then.source:
        raise _other_model(tuned, alias, then, now)
    tuned.memo["accepted by"] = inference


def _other_model(tuned: TunedCall, alias: str, then: Base, now: Base) -> TuningRefused:
    found = "has other weights" if now.source == then.source else f"is {now.source}"
    return TuningRefused(
        f"The skill is refused: {tuned.signature} was tuned with {then.source} as '{alias}', "
        f"which {found} here. Serve that model as '{alias}', or tune the skill again."
    )


def tuned_call(call: Call, request: Request) -> TunedCall | None:
    """What the running skill has learnt for a request. `None` for one that it makes untuned."""
    tuning = call.tuning
    if not isinstance(tuning, Tuning):
        return None
    if not (signature := signature_of(request)):
        for each in tuning.calls:
            if each.signature.name == whole_of(request):
                _warn_once(call, each, "parts", "It reads a long document in parts, untuned.")
        return None
    if tuned := tuning.by_key.get(signature.key):
        call.tuned_calls.add(signature.key)
        if tuned.has_other_prompt(request):
            edited = "Its prompt has changed since, so no answer is sure. Tune it again."
            _warn_once(call, tuned, "prompt", edited)
        return tuned
    if signature.key in tuning.others:
        return None
    alike = [tuned.signature for tuned in tuning.calls if tuned.signature.resembles(signature)]
    if not alike and signature.lone_type and not tuning.others:
        # Nothing marks a lone question that is reworded, but this skill had no untuned call.
        alike = [t.signature for t in tuning.calls if t.signature.lone_type == signature.lone_type]
    # After a tuned call, one like it is a further call, such as a second opinion.
    if any(learnt.key in call.tuned_calls for learnt in alike):
        return None
    if not alike:
        unseen = f"{signature!s:.200} runs untuned, since `tune` did not see it."
        for each in tuning.calls:
            if each.signature.key not in call.tuned_calls:
                _warn_once(call, each, "unseen", f"{unseen} If it is that call, tune again.")
        return None
    if learnt := next((each for each in alike if each.asked == signature.asked), None):
        change = f"now asks '{signature.model:.100}' in its place"
    else:
        learnt = alike[0]
        change = f"has since changed its {'schema' if learnt.kind == 'extract' else 'questions'}"
    raise TuningRefused(
        f"The skill is refused: it was tuned for {learnt}, and {change}. "
        "Tune it again, or delete its tuning."
    )


def _warn_once(call: Call, tuned: TunedCall, topic: str, text: str) -> None:
    if topic not in tuned.memo:
        tuned.memo[topic] = True
        log.warning("%s is tuned for %s. %s", call.skill or "The skill", tuned.signature, text)
