"""Failures in OpenAI's shape."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pharia_skill.csi import CsiError

from ...errors import InvalidRequest, NotFound, PromptTooLong, Unsatisfied
from ...inference.service import UnknownModel
from ..transport import error_headers, error_status, for_caller, json_response

STATELESS = "This host stores no responses: send the whole conversation as `input`."

_TYPES = {401: "authentication_error", 403: "permission_error"}
_CODES: dict[type, str] = {
    UnknownModel: "model_not_found",
    Unsatisfied: "constraint_unsatisfied",
    PromptTooLong: "context_length_exceeded",
}


class BadParameter(InvalidRequest):
    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(f"'{parameter}' {problem}")
        self.parameter = parameter


def error_body(error: CsiError) -> dict[str, Any]:
    status = error_status(error)
    usual = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {
            "message": str(error),
            "type": _TYPES.get(status, usual),
            "param": error.parameter if isinstance(error, BadParameter) else None,
            "code": _CODES.get(type(error)),
        }
    }


class OpenAiRoute(APIRoute):
    """Gives that shape to every failure, those of authentication included."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(request: Request) -> Response:
            try:
                return await handle(request)
            except ClientDisconnect:
                raise
            except Exception as failure:
                # A variable here that held the error would tie the request into a cycle.
                return _explained(for_caller(failure))

        return handle_or_explain


def _explained(error: CsiError) -> Response:
    response = json_response(error_body(error), error_status(error))
    response.headers.update(error_headers(error))
    return response


async def unknown_route(request: Request, error: HTTPException) -> Response:
    """For a 404 or 405 of the router. Whoever asks under `/v1` is likely a client of OpenAI's."""
    path = request.url.path
    if not f"{path}/".startswith("/v1/"):
        return await http_exception_handler(request, error)
    stored = path.startswith(("/v1/responses/", "/v1/conversations"))
    advice = STATELESS if stored else "The page /api-docs lists the routes."
    body = error_body(NotFound(f"There is no route {request.method} {path[:200]}. {advice}"))
    response = json_response(body, error.status_code)
    response.headers.update(error.headers or {})
    return response
