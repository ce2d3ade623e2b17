"""The routes that score options or texts, and generate nothing: decisions and reranking."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, PositiveInt

from pharia_skill.csi import RerankRequest
from pharia_skill.csi.decisions import DecisionRequest
from pharia_skill.csi.wire.decisions import decode_request, encode_decision

from .openai.bodies import RequestBody
from .openai.errors import OpenAiRoute
from .state import CsiDep
from .transport import json_body, json_response, read_json, until_hang_up

router = APIRouter(route_class=OpenAiRoute)

_DECISION = {
    "state": "You charged my card twice.",
    "questions": {
        "team": {
            "type": "choice",
            "instructions": "Which team should handle this message?",
            "criteria": {"billing": None, "shipping": None},
        }
    },
}
_RERANKING = {
    "model": "reranker",
    "query": "When does the last boat go?",
    "documents": ["Puffins nest on the cliffs.", "The last ferry leaves at 19:40."],
}


@router.post("/v1/systemone", tags=["decisions"], openapi_extra=json_body(_DECISION))
async def decide(request: Request, csi: CsiDep) -> Response:
    """Answer questions about a state without generating text. `model` is `default` unless given."""
    asked = await read_json(request, _read_decision)
    decision = await until_hang_up(request.receive, csi.one("decide", asked))
    return json_response(encode_decision(asked, decision))


def _read_decision(body: object) -> DecisionRequest:
    if isinstance(body, dict) and body.get("model") is None:
        body["model"] = "default"
    return decode_request(body)


def _text(given: object) -> object:
    return given.get("text") if isinstance(given, dict) else given


class _RerankBody(RequestBody):
    query: str
    documents: list[Annotated[str, BeforeValidator(_text)]]
    top_n: PositiveInt | None = None
    return_documents: bool = True


@router.post("/v1/rerank", tags=["reranking"], openapi_extra=json_body(_RERANKING))
async def rerank(request: Request, csi: CsiDep) -> Response:
    """The documents by their relevance to the query, best first, as Cohere's API gives them."""
    body = _RerankBody.read(await read_json(request))
    work = csi.one("rerank", RerankRequest(body.model, body.query, body.documents))
    scored = await until_hang_up(request.receive, work)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index, score in sorted(enumerate(scored.scores), key=lambda pair: -pair[1])
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), scored.usage.prompt)
    return json_response({"model": body.model, "results": results[: body.top_n], "usage": usage})
