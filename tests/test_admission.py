import asyncio
import random
from collections import Counter

import pytest

from pharia_host.admission import Capacity, FairQueue, Shares
from pharia_host.caller import Caller
from pharia_host.config.limits import Limits
from pharia_host.errors import Overloaded

pytestmark = pytest.mark.anyio

HOG = ("hog", "a")


def queue(running, waiting):
    limits = Limits(running_calls=running, waiting_calls=waiting)
    return Capacity(limits).queue("running_calls", "waiting_calls")


def caller(party):
    return Caller(party[1], token=party[0])


async def ask(places, party, count=1):
    tasks = [asyncio.create_task(places.take(caller(party))) for _ in range(count)]
    await settle()
    return tasks


async def settle():
    for _ in range(4):
        await asyncio.sleep(0)


def states(tasks):
    return Counter(
        ("refused" if task.exception() else "runs") if task.done() else "waits" for task in tasks
    )


@pytest.mark.parametrize("other", [("other", "a"), ("hog", "b"), (None, "b")])
async def test_whoever_takes_every_place_keeps_no_other_token_or_namespace_out(other):
    places = queue(16, 8)
    hogs = await ask(places, HOG, 30)
    assert states(hogs) == {"runs": 16, "waits": 8, "refused": 6}
    others = await ask(places, other, 30)
    assert states(others) == {"runs": 2, "waits": 4, "refused": 24}
    assert states(hogs) == {"runs": 16, "waits": 4, "refused": 10}
    assert states(hogs[16:20]) == {"waits": 4}

    # The first two only bring the total back to the limit.
    for _ in range(5):
        places.give_back(caller(HOG))
    await settle()
    assert (states(others)["runs"], states(hogs)["runs"]) == (5, 16)


async def test_many_small_callers_get_no_place_beyond_the_limit():
    places = queue(4, 2)
    tasks = [task for n in range(8) for task in await ask(places, (str(n), "a"))]
    assert states(tasks) == {"runs": 4, "waits": 2, "refused": 2}


@pytest.mark.parametrize("seed", range(20))
async def test_no_place_is_lost_however_callers_come_and_leave(seed):
    chance, places = random.Random(seed), queue(3, 5)
    running, tasks = [], []

    async def call(party):
        await places.take(caller(party))
        running.append(ended := asyncio.Event())
        try:
            assert len(running) <= 6
            await ended.wait()
        finally:
            running.remove(ended)
            places.give_back(caller(party))

    for _ in range(300):
        tasks.append(asyncio.create_task(call((chance.choice("aab"), chance.choice("xxy")))))
        if running and chance.random() < 0.5:
            chance.choice(running).set()
        if chance.random() < 0.3:
            chance.choice(tasks[-10:]).cancel()
        if chance.random() < 0.7:
            await asyncio.sleep(0)
        assert places.waiting <= 5
    for task in tasks:
        task.cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(o) for o in outcomes} <= {type(None), Overloaded, asyncio.CancelledError}
    assert states(await ask(places, HOG, 9)) == {"runs": 3, "waits": 5, "refused": 1}


def test_a_token_with_the_only_place_leaves_room_for_another():
    places = Shares(1)
    asked = ["hog", "hog", "other", "third"]
    assert [places.try_take((token, "")) for token in asked] == [True, False, True, False]


async def test_small_amounts_do_not_starve_one_that_needs_the_whole_limit():
    memory, one = FairQueue(Shares(100, stretches=False)), Caller()
    await memory.take(one, 10)
    large, small = (asyncio.create_task(memory.take(one, size)) for size in (500, 10))
    await settle()
    assert states([large, small]) == {"waits": 2}
    memory.give_back(one, 10)
    await settle()
    assert (large.done(), small.done()) == (True, False)
    memory.give_back(one, 500)
    await small
    assert memory.taken.used == 10


def test_memory_is_shared_by_amount():
    memory = Shares(800)
    memory.add(HOG, 790)
    asked = [(HOG, 10), (HOG, 11), (("other", "a"), 100), (("other", "a"), 101)]
    assert [memory.admits(*each) for each in asked] == [True, False, True, False]
