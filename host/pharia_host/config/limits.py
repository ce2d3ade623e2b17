"""`[limits]`: the bounds on what one caller can take."""

from typing import Annotated

import psutil
from pydantic import ByteSize, Field, PositiveFloat, PositiveInt

from .section import Duration, Section

MIB = 1 << 20
Size = Annotated[ByteSize, Field(gt=0)]
"""A number of bytes, or text such as "512MiB"."""


class Limits(Section):
    request_body: Size = ByteSize(50 * MIB)
    request_head: Size = ByteSize(MIB // 8)
    read_timeout: PositiveFloat = 7
    write_timeout: PositiveFloat = 60
    idle_connections: PositiveInt = 4096
    transfer_memory: Size = ByteSize(512 * MIB)
    file_memory: Size = ByteSize(512 * MIB)
    skill_output: Size = ByteSize(50 * MIB)
    # Pydantic parses no deeper, here or inside a skill.
    json_nesting: Annotated[int, Field(gt=0, le=200)] = 200
    timeout: PositiveFloat = 600
    skill_memory: Size = ByteSize(512 * MIB)
    total_skill_memory: Size = Field(
        default_factory=lambda: ByteSize(psutil.virtual_memory().total // 2)
    )
    open_streams: PositiveInt = 64
    unread_output: Size = ByteSize(MIB)
    default_max_tokens: PositiveInt = 2048
    printed: Size = ByteSize(MIB)
    debug_details: Size = ByteSize(8 * MIB)
    running_calls: PositiveInt = 256
    waiting_calls: Annotated[int, Field(ge=0)] = 1024
    running_jobs: PositiveInt = 32
    queued_jobs: PositiveInt = 10_000
    job_storage: Size = ByteSize(2048 * MIB)
    job_keep_time: Annotated[Duration, Field(gt=0)] = 86_400
    job_lease_time: Annotated[Duration, Field(gt=0)] = 30
    job_attempts: PositiveInt = 6
    direct_requests: PositiveInt = 1024
    mcp_values: PositiveInt = 200_000
    batch_size: PositiveInt = 1024
    batch_results: Size = ByteSize(50 * MIB)
    tools: PositiveInt = 128
    images: PositiveInt = 32
    # Pillow opens nothing larger.
    image_pixels: Annotated[int, Field(gt=0, le=178_000_000)] = 50_000_000
    top_logprobs: PositiveInt = 20
    constraint_size: Size = ByteSize(MIB)
    constraint_time: PositiveFloat = 5
    workers: PositiveInt = 2
    worker_time: PositiveFloat = 120
    worker_memory: Size = ByteSize(400 * MIB)
    http_body: Size = ByteSize(10 * MIB)
    store_value: Size = ByteSize(MIB)
    store_quota: Size = ByteSize(256 * MIB)
    skill_depth: PositiveInt = 8
    component_size: Size = ByteSize(256 * MIB)
    compile_cache: Size = ByteSize(4096 * MIB)

    def describe(self, name: str) -> str:
        """A limit as a refusal names it, such as `the limit of 512 MiB (limits.skill-memory)`."""
        value = getattr(self, name)
        if isinstance(value, ByteSize):
            shown = f"{value / MIB:.6g} MiB" if value >= MIB else f"{int(value):,} bytes"
        else:
            shown = f"{value:g} s" if name.endswith(("timeout", "_time")) else f"{value:,}"
        return f"the limit of {shown} (limits.{name.replace('_', '-')})"
