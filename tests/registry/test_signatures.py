import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from pharia_host.calls.skill import NotLoadable
from pharia_host.config.layers import ConfigError, load_settings
from pharia_host.config.settings import Settings
from pharia_host.errors import HostError, Unavailable
from pharia_skill.registry import signatures
from tests.support.catalogs import serving, until
from tests.support.hosts import NO_MODEL, running_host
from tests.support.registries import docker_registry, key_pair, only_loopback, program, sha256
from tests.support.small_skills import answering

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(params=[False, True], ids=["index by tag", "referrers"])
def publish(request, cli, registry, contents, tmp_path):
    contents.lists_referrers = request.param
    key_pair(tmp_path, "ours")
    key_pair(tmp_path, "theirs")

    def run(answer, key=None):
        Path("it.wasm").write_bytes(answering(answer))
        line = f"publish it -R {registry.host} -r acme" + f" --key {key}.key" * bool(key)
        return asyncio.to_thread(cli, line)

    return run


def trusting(registry, *keys):
    team = {"skills": [{"name": "it"}], "registry": registry.host, "base-repository": "acme"}
    return {"team": team | ({"trusted-keys": [f"{key}.pub" for key in keys]} if keys else {})}


@pytest.fixture
def serve(registry, tmp_path):
    return lambda *keys: serving(tmp_path, trusting(registry, *keys), audit_log=tmp_path / "audit")


@pytest.mark.anyio
@pytest.mark.parametrize("key", [None, "theirs"])
async def test_a_version_runs_only_once_a_trusted_key_has_signed_it(
    publish, serve, contents, caplog, key, tmp_path
):
    await publish(1, "ours")
    async with serve("ours") as served:
        await publish(2, key)
        await until(lambda: "signed by none of the keys" in caplog.text)
        assert (await served.ask("team/it"), served.sandbox.loads) == (1, 1)
        await publish(2, "ours")
        await served.comes_to_answer("team/it", 2)
    lines = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    assert [line["outcome"] for line in lines] == ["ok", "refused", "ok"]
    assert lines[1]["digest"] == lines[2]["digest"] != lines[0]["digest"]


@pytest.mark.anyio
async def test_any_of_several_signatures_will_do_and_none_is_made_twice(publish, serve, contents):
    await publish(1, "ours")
    await publish(1, "theirs")
    stored = dict(contents.manifests)
    await publish(1, "ours")
    assert contents.manifests == stored
    for key in ("ours", "theirs"):
        async with serve(key) as served:
            assert await served.ask("team/it") == 1


@pytest.mark.anyio
async def test_a_start_without_the_registry_checks_the_stored_copy(
    publish, serve, registry, tmp_path
):
    async def refused(*keys):
        async with serve(*keys) as served:
            with pytest.raises(Unavailable):
                await served.ask("team/it")
            return served.sandbox.loads == 0

    await publish(1, "ours")
    async with serve("ours"):
        registry.answer = lambda request: None
    async with serve("theirs", "ours") as served:
        assert await served.ask("team/it") == 1
    assert await refused("theirs")

    other = answering(2)
    (tmp_path / f"skills/components/{sha256(other)[7:]}.wasm").write_bytes(other)
    [record] = (tmp_path / "skills/records").glob("*.json")
    changed = json.loads(record.read_text())
    changed["record"]["component"] = sha256(other)
    record.write_text(json.dumps(changed))
    assert await refused("ours")


@pytest.mark.anyio
async def test_what_was_served_before_there_were_keys_is_not_trusted(publish, serve):
    await publish(1)
    async with serve() as served:
        assert await served.ask("team/it") == 1
    async with serve("ours") as served:
        with pytest.raises(Unavailable, match=r"namespaces\.team\.trusted-keys"):
            await served.ask("team/it")


@pytest.mark.anyio
async def test_a_stored_copy_keeps_its_signature_after_a_load_has_failed(publish, serve, registry):
    async def fail(path):
        raise HostError("There is no memory.")

    await publish(1, "ours")
    async with serve("ours"):
        registry.answer = lambda request: None
    async with serve("ours") as served:
        await served.catalog.evict("team", "it")
        served.sandbox.load = fail
        with pytest.raises(NotLoadable):
            await served.ask("team/it")
        del served.sandbox.load
        await served.catalog._namespaces["team"]._components["it"].slot.skill()
    async with serve("ours") as served:
        assert await served.ask("team/it") == 1


@pytest.mark.anyio
async def test_a_jobs_version_that_loads_while_its_key_is_withdrawn_serves_no_later_job(
    publish, serve, registry
):
    await publish(1, "theirs")
    async with serve("ours", "theirs") as served:
        version = ("team", "it", (await served.catalog.get("team", "it")).digest, None)
        await publish(2, "ours")
        await served.comes_to_answer("team/it", 2)
        served.sandbox.gate.clear()
        under_way = asyncio.create_task(served.catalog.version(*version))
        await until(lambda: served.sandbox.loads == 3)
        await served.catalog.update(Settings(namespaces=trusting(registry, "ours")))
        served.sandbox.gate.set()
        await under_way
        with pytest.raises(Unavailable, match="signed by none of the keys"):
            await served.catalog.version(*version)


@pytest.mark.anyio
async def test_a_request_that_outlasts_a_folder_leaves_nothing_to_its_signed_successor(
    publish, registry, tmp_path
):
    await publish(1, "ours")
    Path("it.wasm").write_bytes(answering(2))  # noqa: ASYNC240
    async with serving(tmp_path, {"team": {"directory": tmp_path}}) as served:
        folder = served.catalog._namespaces["team"]
        await served.catalog.update(Settings(namespaces=trusting(registry, "ours")))
        assert await served.ask("team/it") == 1
        await folder.get("it")
        assert await served.ask("team/it") == 1


@pytest.mark.anyio
async def test_a_tag_stays_if_the_signature_cannot_be_stored(publish, registry, contents):
    await publish(1, "ours")
    before = contents.manifests["acme/it", "latest"]
    registry.answer = lambda r: (403, {}, b"") if b'"subject"' in r.body else contents(r)
    assert (await publish(2, "ours")).exit_code == 1
    assert contents.manifests["acme/it", "latest"] == before


def test_a_signature_holds_for_one_digest_and_one_kind_of_statement(monkeypatch):
    key, digest = ec.generate_private_key(ec.SECP256R1()), sha256(b"a")
    bundle, keys = signatures.sign(key, digest), [key.public_key()]
    assert signatures.is_signed(bundle, digest, keys)
    assert not signatures.is_signed(bundle, sha256(b"b"), keys)
    assert not any(signatures.is_signed(bad, digest, keys) for bad in (b"", b"[]", bundle[:-9]))
    with monkeypatch.context() as patch:
        patch.setattr(signatures, "PREDICATE", "https://cyclonedx.org/bom")
        attestation = signatures.sign(key, digest)
    assert not signatures.is_signed(attestation, digest, keys)


def test_a_key_that_cannot_sign_stops_the_upload(cli, refusal, registry, tmp_path):
    key_pair(tmp_path, "locked", "secret")
    key_pair(tmp_path, "wide", curve=ec.SECP384R1)
    line = f"publish greet -R {registry.host} --key "
    assert "Set COSIGN_PASSWORD" in refusal(line + "locked.key")
    assert "password is wrong" in refusal(line + "locked.key", COSIGN_PASSWORD="other")
    assert "no private key" in refusal(line + "locked.pub")
    assert "P-256" in refusal(line + "wide.key")
    assert "Cannot read none.key" in refusal(line + "none.key")
    assert not registry.seen
    assert "signed with" in cli(line + "locked.key", COSIGN_PASSWORD="secret").stdout


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('registry = "localhost"\nskills = []\ntrusted-keys = []', "at least 1"),
        ('registry = "localhost"\nskills = []\ntrusted-keys = ["no.pub"]', "cannot read"),
        ('registry = "localhost"\nskills = []\ntrusted-keys = ["ours.key"]', "no public key"),
        ('directory = "."\ntrusted-keys = ["ours.pub"]', "needs `registry`"),
    ],
)
def test_keys_that_would_guard_nothing_are_refused(tmp_path, table, cause):
    (folder := tmp_path / "etc").mkdir()
    key_pair(folder, "ours")
    (folder / "config.toml").write_text(f"[namespaces.team]\n{table}")
    with pytest.raises(ConfigError, match=cause):
        load_settings(folder / "config.toml")


def with_cosign(folder):
    def run(line):
        command, *arguments = line.split()
        found = program(command) if command == "cosign" else Path(sys.executable).with_name(command)
        return subprocess.run([found, *arguments], check=True, capture_output=True, text=True)

    os.chdir(folder)
    os.environ["COSIGN_PASSWORD"] = "secret"
    run("cosign generate-key-pair")
    with docker_registry(folder / "registry", auth={}) as host:
        run(f"pharia-skill publish greet -R {host} -n ours --key cosign.key")
        run(f"cosign verify --key cosign.pub --insecure-ignore-tlog {host}/ours")
        for name in ("theirs", "unsigned"):
            run(f"pharia-skill publish greet -R {host} -n {name}")
        offline = "--use-signing-config=false --tlog-upload=false"
        run(f"cosign sign --yes --key cosign.key {offline} {host}/theirs")
        names = ("ours", "theirs", "unsigned")
        skills = ", ".join(f'{{ name = "{name}" }}' for name in names)
        config = f'[namespaces.team]\nregistry = "{host}"\nskills = [{skills}]\n'
        config += f'trusted-keys = ["{folder}/cosign.pub"]\n'
        (folder / "host").mkdir()
        with running_host(folder / "host", config=NO_MODEL + config) as served:
            print([served.run(f"team/{name}", {}).status_code for name in names])


@pytest.mark.services
def test_cosign_verifies_our_signature_and_we_verify_its_own(tmp_path):
    inside = (
        "import pathlib, sys; from tests.registry.test_signatures import with_cosign;"
        "with_cosign(pathlib.Path(sys.argv[1]))"
    )
    # cosign would contact public services if it could.
    command = [*only_loopback(), sys.executable, "-c", inside, tmp_path]
    assert subprocess.check_output(command, cwd=CHECKOUT, text=True) == "[200, 200, 503]\n"
