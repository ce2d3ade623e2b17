import copy
import hashlib

from pydantic import BaseModel

from pharia_skill import Csi, CsiError, File, Message, skill


class Input(BaseModel):
    scan: File


class Output(BaseModel):
    entered_early: bool
    refusals: list[str]
    digests: list[str]
    page: File


@skill
def keep(csi: Csi, input: Input) -> Output:
    """Pass a file on, store it and copy it."""
    (page,) = csi.render(csi.render(input.scan)[0])
    shown, refusals = [Message.user("Look.", [page])], []
    for ask in (csi.chat, lambda *asked: list(csi.chat_stream(*asked).stream())):
        try:
            ask("default", shown)
        except CsiError as error:
            refusals.append(str(error))
    entered_early = "data" in vars(input.scan) or "data" in vars(page)
    csi.store.set("kept", [Message.user("Look.", [input.scan])])
    assert "held:" not in str(csi.store.get("kept"))
    (stored,) = csi.store.get("kept", list[Message])[0].images
    files = [stored, copy.deepcopy(input.scan), File(**input.model_dump()["scan"]), input.scan]
    digests = [hashlib.sha256(file.data).hexdigest() for file in files]
    return Output(entered_early=entered_early, refusals=refusals, digests=digests, page=page)
