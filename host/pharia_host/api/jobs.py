"""The routes that show and cancel jobs, and the headers that make a call a job."""

import codecs
import re
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import Headers

from pharia_skill.csi.errors import describe

from ..errors import ErrorKind, HostError, InvalidRequest
from ..jobs.job import ID_PATTERN, Job, Status
from .state import AccessDep, Host, HostDep
from .transport import error_response

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

PREFER, ASYNC = "Prefer", "respond-async"
KEY, REPLAYED = "Idempotency-Key", "Idempotent-Replayed"
LARGEST_PAGE = 1000


# Generated clients have these names beside a skill's own, which may well include `Job`.
class SkillJobError(BaseModel):
    """What a plain call would have answered."""

    status: int
    kind: ErrorKind
    message: str


class SkillJobSummary(BaseModel):
    id: str
    status: Status
    skill: str
    digest: str = Field(description="The version of the skill that accepted the job.")
    acted: bool = Field(description="Whether it has begun to act.")
    attempts: int
    created_at: datetime
    finished_at: datetime | None
    expires_at: datetime | None
    error: SkillJobError | None


class SkillJob(SkillJobSummary):
    output: Any = Field(description="The skill's output, once the job has succeeded.")


class SkillJobPage(BaseModel):
    jobs: list[SkillJobSummary]
    next: str | None = Field(description="Send it as `after` to get the next page.")


class _PageRequest(BaseModel, extra="forbid"):
    status: Status | None = None
    after: str | None = Field(None, pattern=f"^{ID_PATTERN}$")
    limit: int = Field(100, ge=1, le=LARGEST_PAGE)


@router.get("")
async def list_jobs(host: HostDep, access: AccessDep, request: Request) -> SkillJobPage:
    """The caller's jobs without their outputs, the newest first."""
    try:
        asked = _PageRequest.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise InvalidRequest(f"The query is not valid: {describe(error)}") from None
    found = await host.jobs.page(access, asked.status, asked.after, asked.limit + 1)
    shown, more = found[: asked.limit], found[asked.limit :]
    return SkillJobPage(jobs=list(map(_summary, shown)), next=shown[-1].id if more else None)


@router.get("/{id}", response_model=SkillJob)
async def get_job(id: str, host: HostDep, access: AccessDep) -> Response:
    """A job's status, and its output or error once it has finished."""
    return await _shown(host, await host.jobs.get(access, id))


@router.delete("/{id}", response_model=SkillJob)
async def cancel_job(id: str, host: HostDep, access: AccessDep) -> Response:
    """Cancel a job. One that has finished stays as it is."""
    return await _shown(host, await host.jobs.cancel(access, await host.jobs.get(access, id)))


def prefers_job(headers: Headers) -> bool:
    """As in RFC 7240, where a header holds a list, and each preference may have parameters."""
    preferences = ",".join(headers.getlist(PREFER)).lower().split(",")
    return any(re.match(rf"\s*{ASYNC}\s*($|[;=])", each) for each in preferences)


def key_of(headers: Headers) -> str | None:
    if not (keys := headers.getlist(KEY)):
        return None
    if len(set(keys)) > 1 or not re.fullmatch(r"[ -~]{1,255}", keys[0]):
        raise InvalidRequest(f"The header {KEY} is one text of 1 to 255 ASCII characters.")
    return keys[0]


def refuse_for_stream(headers: Headers) -> None:
    """A client that sends a key counts on it, so it must not be ignored."""
    if KEY in headers or prefers_job(headers):
        raise InvalidRequest(
            f"A stream is not stored, so it takes neither {KEY} nor `{PREFER}: {ASYNC}`. "
            "Leave the header out, or call a @skill at its route /run."
        )


async def accepted(host: Host, job: Job) -> Response:
    response = await _shown(host, job)
    response.status_code = 202
    response.headers.update({"Location": f"{router.prefix}/{job.id}", "Preference-Applied": ASYNC})
    return response


async def as_plain_call(host: Host, job: Job) -> Response:
    if (failure := job.error) is None:
        return Response(await host.jobs.output(job), media_type="application/json")
    error = HostError(failure.message)
    error.status, error.kind, error.acted = failure.status, failure.kind, bool(job.acted)
    response = error_response(error)
    if failure.kind == "transient" and not job.acted:
        response.headers["Retry-After"] = "1"
    return response


async def _shown(host: Host, job: Job) -> Response:
    """The output goes in as the skill wrote it, so its numbers keep their digits."""
    output = await host.jobs.output(job) if job.status == "succeeded" else b"null"
    summary = _summary(job).model_dump_json().encode().removesuffix(b"}")
    body = b"".join([summary, b',"output":', output.removeprefix(codecs.BOM_UTF8), b"}"])
    headers = {"Cache-Control": "no-store"} | ({} if job.finished else {"Retry-After": "1"})
    return Response(body, headers=headers, media_type="application/json")


def _summary(job: Job) -> SkillJobSummary:
    return SkillJobSummary(
        id=job.id,
        status=job.status,
        skill=f"{job.namespace}/{job.skill}",
        digest=job.digest,
        acted=job.acted,
        attempts=job.attempts,
        created_at=datetime.fromtimestamp(job.created, UTC),
        finished_at=datetime.fromtimestamp(job.finished, UTC) if job.finished else None,
        expires_at=datetime.fromtimestamp(job.due, UTC) if job.finished else None,
        error=SkillJobError(**vars(job.error)) if job.error else None,
    )
