"""A version's code as bytes, from which any host can load it after its files have changed.

That is a component's file, or a ZIP file of a draft with its tuning. Jobs store these bytes, so
they are part of the jobs' format.
"""

import asyncio
import base64
import hashlib
import io
import json
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import cast

from pharia_skill.guest.bundle import Bundle, Packed

from ..calls.skill import Skill, TunedSkill
from ..errors import Unavailable
from ..sandbox.adapters.local import LocalSkill
from ..sandbox.drafts import Drafts
from ..tuning.format import Tuning

_FACTS, _TUNING = "draft.json", "tuning/"


def of_component(path: Path, digest: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError:
        content = b""
    if f"sha256:{hashlib.sha256(content).hexdigest()}" != digest:
        raise Unavailable(
            f"{path.name} is no longer the version that is served, so a job could not keep that "
            "version. Try again once the new one has loaded. The host's log says if it cannot."
        )
    return content


def of_draft(skill: Skill) -> bytes:
    tuning = None
    if isinstance(skill, TunedSkill):
        tuning = cast(Tuning, skill.tuning)
        skill = skill.skill
    bundle = Bundle.unpack(base64.b64decode(cast(LocalSkill, skill).bundle))
    files = {path: file.read() for path, file in bundle.files.items()}
    facts = {
        "bundle": {**vars(bundle), "files": list(files)},
        "digest": skill.digest,
        "tuning": tuning and tuning.digest,
    }
    files[_FACTS] = json.dumps(facts).encode()
    if tuning:
        files |= {_TUNING + name: content for name, content in tuning.files().items()}
    with io.BytesIO() as copy:
        with zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return copy.getvalue()


async def load_draft(copy: bytes, name: str, drafts: Drafts) -> Skill:
    bundle, digest, tuning = await asyncio.to_thread(_read_draft, copy)
    skill = await drafts.load_bundle(name, bundle, digest)
    return TunedSkill(skill, tuning) if tuning else skill


def _read_draft(copy: bytes) -> tuple[Bundle, str, Tuning | None]:
    with zipfile.ZipFile(io.BytesIO(copy)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    facts, tuning = json.loads(files[_FACTS]), None
    sources = {path: Packed.of(files[path]) for path in facts["bundle"]["files"]}
    if facts["tuning"]:
        learnt = {n.removeprefix(_TUNING): c for n, c in files.items() if n.startswith(_TUNING)}
        tuning = replace(Tuning.read(learnt), digest=facts["tuning"])
    return Bundle(**{**facts["bundle"], "files": sources}), facts["digest"], tuning
