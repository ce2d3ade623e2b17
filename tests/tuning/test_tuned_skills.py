"""Tuned skills on a real host, with the real embedding model."""

import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from pharia_host.calls.skill import NotLoadable
from pharia_host.catalog.slot import published_as
from pharia_host.config.settings import Settings
from pharia_host.engine.jobs import ModelSpec
from pharia_host.engine.networks.torch import lora
from pharia_host.sandbox.loader import Sandbox
from pharia_host.tuning.confidence import Calibration, Curve
from pharia_host.tuning.examples import Examples
from pharia_host.tuning.format import Base, TunedCall
from pharia_skill import YesNo
from pharia_skill.tuning import as_sections
from tests.support.checkpoints import hub_folder
from tests.support.small_skills import answering, for_pharia_engine
from tests.tuning.tunings import SCORECARD, Route, deciding, extracting, files_of, with_head, write

SKILL = """
from typing import Literal
from pydantic import BaseModel
from pharia_skill import Csi, CsiError, Message, skill

class Ticket(BaseModel):
    text: str

class Route(BaseModel):
    team: Literal["billing", "shipping", "password_reset"]

class Routed(BaseModel):
    team: str
    sure: bool | None = None
    inner: dict | None = None

@skill
def route(csi: Csi, ticket: Ticket) -> Routed:
    try:
        found = csi.extract_detailed("default", [Message.user(ticket.text)], Route)
    except CsiError:
        return Routed(team="caught")
    return Routed(team=found.value.team, sure=found.sure, inner=None)
"""
TICKET = {"text": "The package has not come yet."}


MIXED = """
from typing import Literal
from pydantic import BaseModel, Field
from pharia_skill import Csi, Message, Quote, YesNo, skill

class Ticket(BaseModel):
    text: str

class Proven(BaseModel):
    team: Literal["billing", "shipping", "password_reset"]
    proof: Quote = Field(max_length=12)

class Found(BaseModel):
    value: Proven
    place: list[int]
    sure: bool | None
    confidence: dict[str, float]
    yes: dict[str, float]

@skill
def mixed(csi: Csi, ticket: Ticket) -> Found:
    found = csi.extract_detailed("default", [Message.user(ticket.text)], Proven)
    answers = csi.decide("default", ticket.text, {"late": YesNo("Late?"), "rude": YesNo("Rude?")})
    proof = found.value.proof
    return Found(
        value=found.value,
        place=[proof.source, proof.start, proof.end],
        sure=found.sure,
        confidence=found.confidence,
        yes={name: answer.probability for name, answer in answers.items()},
    )
"""


@pytest.fixture
def embed(host):
    def vectors(texts):
        reply = host.http.post("/v1/embeddings", json={"model": "embedding", "input": texts})
        return np.array([row["embedding"] for row in reply.json()["data"]], np.float32)

    return vectors


@pytest.fixture
def add(host, embed):
    """Saves a draft, with a head if it is given a threshold."""
    names = set()

    def save(name, source=SKILL, threshold=None):
        if name not in names:
            (host.skills / f"{name}.py").write_text(source)
        names.add(name)
        if threshold is not None:
            call = with_head(extracting(Route), embed=embed, threshold=threshold)
            write(host.skills / f"{name}.tuning", files_of(call))
        return host.skills / f"{name}.tuning"

    yield save
    for name in names:
        (host.skills / f"{name}.py").unlink()
        shutil.rmtree(host.skills / f"{name}.tuning", ignore_errors=True)


def test_a_draft_follows_its_tuning(host, add):
    def metadata():
        return host.http.get("/v1/skills/local/tuned_route/metadata")

    add("tuned_route")
    untuned = metadata()
    assert "scorecard" not in untuned.json()

    add("tuned_route", threshold=0.5)
    first = host.run("tuned_route", TICKET)
    assert first.json() == {"team": "shipping", "sure": True, "inner": None}
    assert metadata().json()["scorecard"] == SCORECARD.model_dump()
    forgot = {"text": "I forgot my password."}
    assert host.run("tuned_route", forgot).json()["team"] == "password_reset"
    assert [d["sure"] for n, d in host.events("tuned_route", TICKET, "debug") if n == "csi"] == [
        True
    ]

    folder = add("tuned_route", threshold=1.0)
    second = host.run("tuned_route", TICKET)
    assert second.json()["sure"] is False
    # A batch goes on only with the digest that it began with.
    assert len({reply.headers["X-Skill-Digest"] for reply in (untuned, first, second)}) == 3

    (folder / "arrays.safetensors").write_bytes(b"cut")
    damaged = host.run("tuned_route", TICKET)
    assert damaged.status_code == 503
    assert "tuned_route.tuning cannot be used: its arrays.safetensors is damaged" in damaged.text

    shutil.rmtree(folder)
    assert metadata().json() == untuned.json()


def test_a_called_skill_has_its_own_tuning_and_never_its_callers(host, add):
    def calling(name):
        return SKILL.replace("inner=None", f"inner=csi.call_skill('{name}', ticket)")

    add("tuned_outer", calling("tuned_middle"), threshold=0.5)
    add("tuned_middle", calling("tuned_inner"))
    add("tuned_inner", threshold=1.0)
    outer = host.run("tuned_outer", TICKET).json()
    assert [outer["sure"], outer["inner"]["sure"], outer["inner"]["inner"]["sure"]] == [
        True,
        None,
        False,
    ]


def test_a_head_examples_and_an_adapter_work_together_on_a_local_model(host, add, embed):
    folder, module = add("tuned_mixed", MIXED), {}
    exec(MIXED, module)
    before = host.run("tuned_mixed", TICKET).json()

    random, layer = torch.Generator().manual_seed(0), "model.layers.29.self_attn.o_proj"
    factors = {
        f"base_model.model.{layer}.lora_{name}.weight": torch.randn(shape, generator=random)
        for name, shape in {"A": (2, 576), "B": (576, 2)}.items()
    }
    weights = ModelSpec("default", hub_folder()).fingerprint()
    learnt = {
        "model": Base(source="renamed", fingerprint=weights),
        "adapter": lora.encode(factors, weights, 0.5),
    }
    shown = Examples(
        [("Lost parcel", {"team": "shipping", "proof": "Lost"})], embed(["Lost parcel"])
    )
    proven = with_head(extracting(module["Proven"]), "/team", embed, 0.5, examples=shown, **learnt)
    questions = deciding(late=YesNo("Late?"), rude=YesNo("Rude?"))
    only_late = Calibration(fields={"/late": Curve()})
    write(folder, files_of(proven, TunedCall(questions, calibration=only_late, **learnt)))

    after = host.run("tuned_mixed", TICKET).json()
    assert (after["value"]["team"], after["sure"]) == ("shipping", True)
    source, start, end = after["place"]
    assert (source, TICKET["text"][start:end]) == (0, after["value"]["proof"])
    assert after["confidence"].keys() == {"/team", "/proof"}
    assert after["yes"]["late"] != pytest.approx(before["yes"]["late"], abs=1e-3)
    assert after["yes"]["rude"] == pytest.approx(before["yes"]["rude"], abs=1e-4)


def test_a_skill_cannot_catch_its_refusal(host, add):
    add("tuned_edited", SKILL.replace('"billing", ', ""), threshold=0.5)
    refused = host.run("tuned_edited", TICKET)
    assert (refused.status_code, refused.headers["X-Error-Kind"]) == (503, "skill")
    assert "has since changed its schema" in refused.text

    other = TunedCall(extracting(Route), Base(source="acme/other", fingerprint="f"))
    write(add("tuned_elsewhere"), files_of(other))
    assert "tuned with acme/other as 'default'" in host.run("tuned_elsewhere", TICKET).text


@pytest.mark.anyio
@pytest.mark.parametrize("component", [answering(1), for_pharia_engine()], ids=["local", "pharia"])
async def test_a_component_brings_its_tuning(component, tmp_path):
    files, settings, path = files_of(with_head(extracting(Route))), Settings(), tmp_path / "a.wasm"
    with closing(Sandbox(settings.limits, settings.cache_dir)) as sandbox:
        path.write_bytes(component + as_sections(files))
        pulled = published_as("sha256:manifest", await sandbox.load(path))
        assert (pulled.digest, pulled.tuning.files()) == ("sha256:manifest", files)
        path.write_bytes(component + as_sections({**files, "tuning.json": b"{"}))
        with pytest.raises(NotLoadable, match=r"tuning cannot be used: its tuning\.json"):
            await sandbox.load(path)


def test_weights_are_known_by_their_content_and_not_by_their_place(tmp_path):
    weights = np.random.default_rng(0).normal(size=1 << 20).astype(np.float32)
    for name, values in {"one": weights, "copy": weights, "trained": weights * 1.001}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(values.tobytes())
    one, copy, trained = (
        ModelSpec(n, tmp_path / n).fingerprint() for n in ("one", "copy", "trained")
    )
    assert one == copy != trained
