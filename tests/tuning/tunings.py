"""Small tunings that are fitted without `tune`, for tests of how they are served."""

import zlib
from typing import Literal

import numpy as np
from pydantic import BaseModel

from pharia_host.inference.embedding import PROBES, fingerprint_of
from pharia_host.tuning.confidence import Calibration, Curve
from pharia_host.tuning.format import Base, TunedCall, Tuning
from pharia_host.tuning.head import fit_head, option_texts
from pharia_host.tuning.signature import signature_of
from pharia_skill.csi import ChatParams, ChatRequest, DecisionRequest, Message
from pharia_skill.csi.extraction import OutputType
from pharia_skill.tuning import Estimate, Scorecard

TEAMS = ["billing", "shipping", "password_reset"]
CASES = {
    "my invoice is wrong": "billing",
    "I was charged twice on the invoice": "billing",
    "refund the charged amount": "billing",
    "my parcel is late": "shipping",
    "the parcel never arrived": "shipping",
    "track the delivery": "shipping",
}
SCORECARD = Scorecard(cases=6, calls=[], after=Estimate(value=0.9, low=0.8, high=1, cases=6))


class Route(BaseModel):
    team: Literal["billing", "shipping", "password_reset"]


def bag_of_words(texts):
    """Stands in for an embedder: texts are near if they share words."""
    rows = np.zeros((len(texts), 128), np.float32)
    for row, text in zip(rows, texts, strict=True):
        for word in text.lower().split():
            row[zlib.crc32(word.encode()) % 128] += 1
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def extraction(kind, model="default", messages=()):
    params = ChatParams(response_format=OutputType(kind).format)
    return ChatRequest(model, list(messages) or [Message.user("text")], params)


def extracting(kind):
    return signature_of(extraction(kind))


def deciding(**questions):
    return signature_of(DecisionRequest("default", "text", questions))


def embedder(embed=bag_of_words):
    return Base(source="words", fingerprint=fingerprint_of(embed(list(PROBES.values()))))


def with_head(signature, pointer="/team", embed=bag_of_words, threshold=0.8, **more):
    """A call whose head has learnt `CASES`, which have none for `password_reset`."""
    options = signature.choices[pointer]
    labels = [[option.value for option in options].index(team) for team in CASES.values()]
    head = fit_head(embed(list(CASES)), labels, embed(option_texts(options)))
    curve = Curve(threshold=threshold)
    more.setdefault("calibration", Calibration(fields={pointer: curve}, whole=curve, target=0.9))
    return TunedCall(signature, embedder=embedder(embed), heads={pointer: head}, **more)


def files_of(*calls):
    return Tuning(calls, scorecard=SCORECARD).files()


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
