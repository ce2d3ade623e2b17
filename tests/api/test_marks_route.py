import asyncio
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from pharia_host.api import marks, state
from pharia_host.caller import Caller
from pharia_host.config.limits import Limits
from pharia_host.errors import Unavailable


def test_a_scan_that_never_ends_is_given_up_at_the_timeout():
    async def run(*arguments, caller):
        await asyncio.Event().wait()

    workers = SimpleNamespace(limits=Limits(timeout=0.01), run=run)
    csi = SimpleNamespace(
        services=SimpleNamespace(workers=workers), call=SimpleNamespace(caller=Caller())
    )
    app = FastAPI()
    app.include_router(marks.router)
    app.dependency_overrides[state._csi] = lambda: csi
    app.state.host = SimpleNamespace(settings=SimpleNamespace(limits=workers.limits))
    with pytest.raises(Unavailable, match=r"took longer than .*timeout"):
        TestClient(app).post("/v1/marks", json={"files": [], "quotes": []})
