import json
import random
from contextlib import closing

import psycopg
import pytest
from click.testing import CliRunner

from pharia_host.cli import main
from pharia_host.config.settings import Settings
from pharia_host.store.tables import StoreTables
from pharia_skill import CsiError
from pharia_skill.csi import store as sdk_store
from tests.store.test_store import postgres, replica, settings, store  # noqa: F401

ALPHABET = "aA%_\\/ 'é\uffff🌩\U0010ffff"


def test_a_prefix_gives_the_keys_that_begin_with_it_in_pages(store, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sdk_store, "PAGE", 7)
    draw = random.Random(0)
    keys = sorted({"".join(draw.choices(ALPHABET, k=draw.randint(1, 3))) for _ in range(35)})
    for key in keys:
        store.set(key, 0)
    store.set("pharia/hidden", 0)
    store.set("a-gone", 0, ttl=1e-9)
    for prefix in ["", *ALPHABET, *keys]:
        wanted = [key for key in keys if key.startswith(prefix)]
        assert store.list(prefix) == wanted
        assert store.list(prefix, after=keys[3], limit=8) == [k for k in wanted if k > keys[3]][:8]


@pytest.mark.services
def test_the_order_does_not_follow_the_language_of_the_database(postgres):  # noqa: F811
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as db:
        db.execute("CREATE DATABASE de TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'de'")
    with replica(Settings(store_url=postgres.url("de"))) as csi:
        for key in ("b", "ä", "A", "a/1", "a"):
            csi.store.set(key, 0)
        assert csi.store.list() == ["A", "a", "a/1", "b", "ä"]
        assert csi.store.list("a") == ["a", "a/1"]


def test_a_skill_cannot_reach_an_approval_by_its_key(tmp_path):
    with replica(Settings(data_dir=tmp_path)) as csi, pytest.raises(CsiError, match="host's own"):
        csi.store.set("pharia/approval-2/ann/c1", {"call": ["pay", {}]})


def command(settings, *arguments):  # noqa: F811
    env = {"PHARIA_STORE_URL": settings.store_url, "PHARIA_DATA_DIR": str(settings.data_dir)}
    return CliRunner(env=env).invoke(main, ["store", *arguments])


def test_the_commands_list_show_and_erase(settings):  # noqa: F811
    def output(*arguments):
        result = command(settings, *arguments)
        assert result.exit_code == 0, result.output
        return result.stdout.splitlines()

    approval = "pharia/approval-2/https%3A%2F%2Fa%23ann/c1"
    with closing(StoreTables(settings)) as tables:
        for key in ("c/1_/a", "c/1_/b\n\x1b", "c/10/a", approval):
            tables.write("shop", key, '{"total":1.10}', None, None)
        tables.write("other", "c/1_/a", "1", None, None)
        assert output("list") == ["other", "shop"]
        assert output("list", "shop", "c/1_") == ["c/1_/a", "c/1_/b\\u000a\\u001b"]
        (line,) = output("list", "shop", "--after", "c/1_/a", "--limit", "1", "--json")
        assert json.loads(line) == {"key": "c/1_/b\n\x1b", "value": {"total": 1.1}}
        assert output("get", "shop", "c/10/a") == ['{"total":1.10}']
        erasing = ["--prefix", "c/1_/", "--approvals-of", "https://a#ann"]
        assert output("delete", "shop", "c/1", *erasing) == ["Deleted 3 entries."]
        assert (output("list", "shop"), output("list", "other")) == (["c/10/a"], ["c/1_/a"])
        tables.write("shop", "fits", "1" * 2800, None, None)
    assert "no value" in command(settings, "get", "shop", "c/1_/a").stderr
    assert "it has: other, shop" in command(settings, "delete", "shpo", "a").stderr
    assert "none that is empty" in command(settings, "delete", "shop", "--prefix", "").stderr


def test_an_erased_customer_is_in_no_file_while_a_host_has_the_store_open(tmp_path):
    own, draw = Settings(data_dir=tmp_path), random.Random(0)
    with closing(StoreTables(own)) as host:
        for _ in range(300):
            who = draw.choice(["annabel", "bob", "eve"])
            value = json.dumps(who * draw.choice([1, 30, 900]))
            host.write("shop", f"{who}/{draw.randrange(60)}", value, None, None)
        host.write("shop", "expired", '"annabel"', 1e-9, None)
        assert command(own, "delete", "shop", "--prefix", "annabel/").exit_code == 0
        assert [file.name for file in tmp_path.iterdir() if b"annabel" in file.read_bytes()] == []
        host.write("shop", "later", "1", None, None)
        assert len(host.keys("shop", "bob/", "", 99)) > 30
