"""The same tests for SQLite and PostgreSQL and, where they can apply, for the stand-ins."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel, ConfigDict, Field

from pharia_host.config.settings import Settings
from pharia_host.store import service
from pharia_host.store.service import KeyValueStore
from pharia_host.store.tables import StoreTables
from pharia_host.testing.embedded import EmbeddedHost
from pharia_skill import CsiError, Message, ToolCall
from pharia_skill.csi import numerals
from pharia_skill.csi.store import StoreRequest
from pharia_skill.testing import RecordingCsi, ReplayCsi, StubCsi
from tests.support.hosts import eventually
from tests.support.postgres import running_postgres

DATABASES = ["sqlite", pytest.param("postgres", marks=pytest.mark.services)]


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server


def settings_for(kind, request):
    url = request.getfixturevalue("postgres").new_database() if kind == "postgres" else None
    limits = {"store_value": 1000, "store_quota": 3000}
    return Settings(data_dir=request.getfixturevalue("tmp_path"), store_url=url, limits=limits)


@contextmanager
def replica(settings):
    with EmbeddedHost.open(settings) as host, host.csi() as csi:
        yield csi


@pytest.fixture(params=DATABASES)
def settings(request):
    return settings_for(request.param, request)


@pytest.fixture(params=[*DATABASES, "stub"])
def store(request):
    """Through the JSON codec, as a skill in a sandbox has it."""
    if request.param == "stub":
        yield StubCsi().store
        return
    with replica(settings_for(request.param, request)) as csi:
        yield RecordingCsi(csi).store


class Order(BaseModel):
    model_config = ConfigDict(strict=True)
    number: int = Field(alias="Nr.")
    total: Decimal
    day: date


def test_json_values_come_back_as_they_were(store):
    for value in (0, False, "", [], {}, 0.1, 2**70, "a\0'; --é🌩", {"b": [None], "a": 1}):
        store.set("k'?%s é", value)
        assert repr(store.get("k'?%s é")) == repr(value)
    store.delete("k'?%s é")
    store.delete("never set")
    assert store.get("k'?%s é") is None


def test_models_and_conversations_come_back_typed(store):
    order = Order(**{"Nr.": 7}, total=Decimal("19.90"), day=date(2026, 3, 4))
    messages = [Message.user("a"), Message.assistant(None, [ToolCall("1", "f", {"x": 1.5})])]
    store.set("order", order)
    store.set("messages", messages)
    assert store.get("order") == {"Nr.": 7, "total": "19.90", "day": "2026-03-04"}
    assert (store.get("order", Order), store.get("none", Order)) == (order, None)
    assert store.get("messages", list[Message]) == messages
    store.update("order", lambda old: old.model_copy(update={"number": old.number + 1}), Order)
    assert store.get("order", Order).number == 8


def test_an_update_keeps_the_expiry_and_a_set_replaces_it(store):
    store.set("lasting", 1, ttl=0.3)
    store.set("lasting", 2)
    store.set("long", 3, ttl=timedelta(days=1))
    store.set("brief", 1, ttl=0.3)
    # Were the value gone already, this would leave it so.
    store.update("brief", lambda count: count and count + 1)
    eventually(lambda: store.get("brief") is None, 20)
    assert (store.get("lasting"), store.get("long")) == (2, 3)
    assert store.update("brief", lambda count: [count]) == [None]


def test_an_update_starts_again_if_the_value_changed_under_it(store):
    seen = []

    def add_one(count):
        seen.append(count)
        if count is None:
            store.set("count", 10)
        return (count or 0) + 1

    assert (store.update("count", add_one), seen) == (11, [None, 10])


def test_a_refused_or_failing_write_changes_nothing(store, monkeypatch):
    monkeypatch.setattr(service, "LEASE_SECONDS", 3600)
    store.set("a", 1)
    with pytest.raises(ZeroDivisionError):
        store.update("a", lambda value: value / 0)
    with pytest.raises(ValueError, match="NaN"):
        store.set("a", [float("nan")])
    with pytest.raises(ValueError, match="ttl must be above 0"):
        store.set("a", 2, ttl=0)
    with pytest.raises(TypeError, match="A key is a str, not int"):
        store.set(7, 2)
    assert store.update("a", lambda value: value + 1) == 2


def test_1000_concurrent_updates_on_two_replicas_lose_none(settings):
    with replica(settings) as one, replica(settings) as two, ThreadPoolExecutor(200) as threads:
        counts = threads.map(
            lambda csi: csi.store.update("count", lambda count: (count or 0) + 1), [one, two] * 500
        )
        assert sorted(counts) == list(range(1, 1001))
        assert one.store.get("count") == two.store.get("count") == 1000


def test_an_update_that_stalls_does_not_stop_the_others(settings, monkeypatch):
    monkeypatch.setattr(service, "LEASE_SECONDS", 0.05)
    begun, overtaken = threading.Event(), threading.Event()

    def slowly(text):
        begun.set()
        assert overtaken.wait(60)
        return f"{text} slow"

    with replica(settings) as csi, ThreadPoolExecutor(1) as thread:
        slow = thread.submit(csi.store.update, "a", slowly)
        assert begun.wait(60)
        csi.store.update("a", lambda _: "quick")
        overtaken.set()
        assert slow.result() == "quick slow"


def test_limits_name_themselves_and_room_comes_back(settings):
    with replica(settings) as csi:
        store, big = csi.store, "x" * 900
        for key in ("", "k" * 1025, "\0", "\ud800"):
            with pytest.raises(CsiError, match="1 to 1,024 bytes"):
                store.get(key)
        with pytest.raises(CsiError, match=r"limits\.store-value"):
            store.set("a", "é" * 500)
        for key in "abcabc":
            store.set(key, big)
        with pytest.raises(CsiError, match=r"'local' would be over .*limits\.store-quota"):
            store.set("d", big)
        assert (store.get("c"), store.get("d")) == (big, None)
        store.delete("a")
        store.set("d", big, ttl=0.01)
        eventually(lambda: store.get("d") is None, 20)
        store.set("e", big)


@pytest.mark.anyio
async def test_namespaces_share_neither_values_nor_a_quota(settings):
    store = KeyValueStore(settings)
    writes = [(name, StoreRequest("set", key, name * 900)) for name in "xy" for key in "abc"]
    await asyncio.gather(*(store.answer(*write) for write in writes))
    read = [(await store.answer(name, StoreRequest("get", "a"))).value for name in "xyz"]
    await store.close()
    assert read == ["x" * 900, "y" * 900, None]


@pytest.mark.anyio
async def test_a_number_comes_back_with_all_its_digits(settings):
    store, text = KeyValueStore(settings), "[12345678901234567.89,19.90]"
    await store.answer("shop", StoreRequest("set", "amounts", numerals.loads(text)))
    read = await store.answer("shop", StoreRequest("get", "amounts"))
    await store.close()
    assert numerals.dumps(read.value) == text


def test_what_was_acknowledged_survives_kill_9(settings):
    script = Path(__file__).with_name("counting.py")
    command = [sys.executable, script, settings.data_dir, settings.store_url or ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        printed = [writer.stdout.readline() for _ in range(50)]
        writer.kill()
        acknowledged = int([*printed, *writer.stdout][-1])
    with replica(settings) as csi:
        assert csi.store.get("count") - acknowledged in (0, 1)


def test_a_later_format_is_refused_and_left_alone(settings):
    with closing(StoreTables(settings)) as tables, tables._database.transaction(write=True) as db:
        assert list(db.execute("SELECT version FROM pharia_store_format")) == [(1,)]
        db.execute("UPDATE pharia_store_format SET version = 2")
    with replica(settings) as csi, pytest.raises(CsiError, match="has format 2"):
        csi.store.set("a", 1)


@pytest.mark.services
def test_a_cluster_that_shares_its_index_shares_its_store(postgres, tmp_path):
    url = postgres.new_database()
    with replica(Settings(data_dir=tmp_path, index_url=url)) as csi:
        csi.store.set("a", 1)
    with replica(Settings(data_dir=tmp_path, store_url=url)) as csi:
        assert csi.store.get("a") == 1
    assert list(tmp_path.iterdir()) == []


def test_a_recording_replays_an_update(tmp_path):
    recorder = RecordingCsi(StubCsi())
    recorder.store.update("a", lambda _: [1], ttl=5)
    recorder.save(tmp_path / "calls.json")
    assert ReplayCsi(tmp_path / "calls.json").store.update("a", lambda _: [1], ttl=5) == [1]
    with pytest.raises(AssertionError, match="has changed"):
        ReplayCsi(tmp_path / "calls.json").store.update("a", lambda _: [2], ttl=5)


def test_a_subclass_may_still_use_the_names_for_its_own_ends():
    class Mine(StubCsi):
        def __init__(self):
            self.store, self.caller, self.http = {}, "me", None

    assert (Mine().store, Mine().caller) == ({}, "me")
