import tomllib
from dataclasses import replace

import httpx2
import pytest
from fastapi import FastAPI
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from pharia_host.api.middleware import LoopbackOnly
from pharia_host.app import Core, create_app
from pharia_host.cluster.plan import plan
from pharia_host.config.layers import load_settings
from pharia_host.config.settings import Settings
from pharia_host.errors import HostError
from pharia_host.jobs.queue import JobQueue
from tests.support.hosts import NO_MODEL

HEAD, CPU, GPUS = {"memory": 1}, {"CPU": 8}, {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "engine", "asked", "expected"),
    [
        ([HEAD, CPU, CPU], {}, None, (2, 0, 1, 8)),
        ([HEAD, CPU, CPU], {}, 3, (3, 0, 1, 4)),
        ([CPU], {"threads": 3}, 2, (2, 0, 3, 3)),
        ([CPU, GPUS, GPUS], {}, None, (8, 1, 1, None)),
        ([GPUS], {"device": "cpu"}, None, (1, 0, 1, 32)),
        ([HEAD], {"device": "cuda"}, 2, (2, 1, 1, None)),
        ([], {}, None, (1, 0, 1, None)),
    ],
)
def test_replicas_get_a_gpu_each_or_share_the_cores(nodes, engine, asked, expected):
    planned = plan(Settings(engine=engine), nodes, asked)
    assert (planned.replicas, planned.gpus, planned.cpus, planned.threads) == expected


@pytest.mark.anyio
@pytest.mark.parametrize(("address", "status"), [("127.0.0.1", 200), ("192.0.2.1", 403)])
async def test_a_host_set_up_for_loopback_refuses_calls_to_other_addresses(address, status):
    in_process = httpx2.ASGITransport(LoopbackOnly(PlainTextResponse("ok")))
    async with httpx2.AsyncClient(transport=in_process) as client:
        response = await client.get(f"http://{address}/", headers={"Host": "localhost"})
    assert response.status_code == status


def test_on_several_machines_an_index_and_a_store_in_files_are_refused_and_the_rest_works(tmp_path):
    settings = Settings.model_validate(tomllib.loads(NO_MODEL) | {"data-dir": tmp_path})
    app = create_app(settings, replace(Core.of(settings), one_machine=False))
    with TestClient(app, "http://localhost") as http:
        document = http.put("/v1/collections/a/b/docs/c", json={"text": "Cats purr."})
        assert (document.status_code, "`index-url`" in document.text) == (500, True)
        with pytest.raises(HostError, match="`store-url`"):
            app.state.host.services.store.answer("a", None)
        assert http.get("/v1/skills").status_code == 200
    assert not list(tmp_path.glob("*.sqlite"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_a_replica_has_the_job_queue_of_its_own_project(tmp_path, monkeypatch):
    from pharia_host.cluster import deployment

    (file := tmp_path / "shop.toml").write_text(NO_MODEL)
    monkeypatch.delenv("PHARIA_DATA_DIR", raising=False)
    settings, served = load_settings(file, {"metrics-address": ""}), []
    monkeypatch.setattr(deployment, "_confine_replica_port", lambda: None)
    monkeypatch.setattr(deployment, "create_app", lambda own, _: served.append(own) or FastAPI())
    application = deployment.deployment(settings, plan(settings, [], None))
    deployment.Replica(*application._bound_deployment.init_args)
    assert JobQueue(served[0]).file == JobQueue(settings).file != JobQueue(Settings()).file
