import asyncio

import pytest

from pharia_host.api.middleware import Paced


@pytest.mark.anyio
async def test_a_probe_and_another_caller_pass_a_burst_and_none_of_it_is_lost():
    begun = []

    async def app(scope, receive, send):
        begun.append(scope["path"])

    paced = Paced(app)

    def request(path, token):
        scope = {"type": "http", "path": path, "headers": [(b"authorization", token)]}
        return asyncio.create_task(paced(scope, None, None))

    burst = [request(f"/{number}", b"one") for number in range(1000)]
    others = [request("/other", b"two"), request("/health", b"one")]
    await asyncio.sleep(0)
    burst.pop(500).cancel()
    await asyncio.gather(*burst, *others)
    assert max(begun.index("/health"), begun.index("/other")) < 20
    numbers = [int(path[1:]) for path in begun if path[1:].isdigit()]
    assert numbers == [number for number in range(1000) if number != 500]
