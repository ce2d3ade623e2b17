"""The example agent in the sandboxes of two replicas, with a shop and a model over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from pharia_host.config.settings import Settings
from pharia_host.testing.embedded import EmbeddedHost
from skills.support import Reply, Turn
from tests.support.model_servers import call, ending, model_server, says
from tests.support.postgres import running_postgres
from tests.support.shop import KEY, running_shop


def calls(tool):
    return [call(tool, '{"number": "7"}'), *ending("tool_calls")]


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def test_a_refund_that_is_approved_many_times_on_both_replicas_is_made_once(store, tmp_path):
    with ExitStack() as stack:
        shop, model = stack.enter_context(running_shop()), stack.enter_context(model_server())
        service = {"url": shop.url, "headers": {"X-Api-Key": KEY}, "methods": ["GET", "POST"]}
        local = {"directory": Path(__file__).parents[2] / "skills", "http": {"shop": service}}
        shared = store == "postgres" and stack.enter_context(running_postgres()).new_database()
        settings = Settings(
            data_dir=tmp_path,
            store_url=shared,
            models={"default": {"source": "big", "url": model.url}},
            namespaces={"local": local},
        )
        hosts = [stack.enter_context(EmbeddedHost.open(settings)) for _ in range(2)]

        def turn(replica, **input):
            with hosts[replica].csi() as csi:
                return csi.call_skill("support", Turn(conversation="c", **input), Reply)

        model.script(
            calls("look_up_order"), says("A teapot."), calls("refund_order"), says("Done.")
        )
        assert turn(0, message="What is in order 7?") == Reply(text="A teapot.", pending=[])
        (pending,) = turn(1, message="Refund it.").pending
        assert (pending.name, pending.arguments) == ("refund_order", {"number": "7"})
        assert "Teekännchen" in str(model.requests[-1]["messages"])
        assert [request.target for request in shop.requests] == ["/api/orders/7"] * 2

        def approve(replica):
            return turn(replica, approvals={pending.id: True}).text

        with ThreadPoolExecutor(8) as threads:
            assert set(threads.map(approve, [0, 1] * 4)) == {"Done."}
        (refund,) = shop.requests[2:]
        assert (refund.method, refund.target) == ("POST", "/api/refunds")
        assert (json.loads(refund.body), refund.headers["X-Api-Key"]) == ({"order": 7}, KEY)
