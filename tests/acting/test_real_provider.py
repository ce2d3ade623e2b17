"""Against oidc-provider from npm, which Node.js finds through NODE_PATH."""

import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from tests.support.hosts import NO_MODEL, running_host
from tests.support.small_skills import answering

pytestmark = pytest.mark.services


@contextmanager
def real_provider(port, key_id):
    command = ["node", Path(__file__).parents[1] / "support/oidc_provider.cjs", str(port), key_id]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("http")).strip()
        finally:
            process.kill()


def sign_in(issuer, user):
    """The authorization code flow, as a browser and an application go through it."""
    with httpx2.Client(base_url=issuer, trust_env=False, follow_redirects=True) as browser:
        back = {"redirect_uri": f"{issuer}/back"}
        query = {"client_id": "app", "response_type": "code", "scope": "openid run", **back}
        page = browser.get("/auth", params=query)
        page = browser.post(page.url, data={"prompt": "login", "login": user, "password": "any"})
        page = browser.post(page.url, data={"prompt": "consent"})
        grant = {"grant_type": "authorization_code", "code": page.url.params["code"], **back}
        return browser.post("/token", data=grant, auth=("app", "secret")).json()


def test_users_sign_in_and_the_key_rotates(tmp_path):
    (tmp_path / "skills").mkdir()
    (tmp_path / "skills/hello.wasm").write_bytes(answering("hi"))
    with ExitStack() as stack, ExitStack() as first:
        issuer = first.enter_context(real_provider(0, "first"))
        config = (
            f'{NO_MODEL}[access.oidc]\nissuer = "{issuer}"\naudience = "pharia"\n'
            'roles.agents = { claims.groups = "support", namespaces = ["local"] }'
        )
        host = stack.enter_context(running_host(tmp_path, config=config))

        def status(token):
            return host.run("hello", {}, headers={"Authorization": f"Bearer {token}"}).status_code

        ann, eve = sign_in(issuer, "ann"), sign_in(issuer, "eve")
        assert (status(ann["access_token"]), status(eve["access_token"])) == (200, 403)
        # That one is meant for the application.
        assert status(ann["id_token"]) == 401
        first.close()
        assert status(ann["access_token"]) == 200
        stack.enter_context(real_provider(httpx2.URL(issuer).port, "second"))
        assert status(sign_in(issuer, "ann")["access_token"]) == 200
        assert status(ann["access_token"]) == 401
