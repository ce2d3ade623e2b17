import shutil
from pathlib import Path

import pytest

from tests.support.components import component
from tests.support.hosts import running_host
from tests.support.model_servers import model_server
from tests.support.providers import running_provider
from tests.support.shop import KEY, running_shop

SKILLS = Path(__file__).with_name("skills")
ADMIN, APP, BOB = "the-admins-secret-token", "the-apps-secret-token", "the-secret-token-of-bob"
AS_ADMIN, AS_BOB = ({"Authorization": f"Bearer {token}"} for token in (ADMIN, BOB))
CONFIG = f"""
audit-log = "audit.jsonl"

[access.oidc]
audience = "pharia"
allow = ["skills", "tools"]
roles.staff = {{ claims.groups = "staff", namespaces = ["local"] }}
roles.operators = {{ claims.groups = "operators", admin = true }}

[access.tokens]
operator = {{ secret = "{ADMIN}", admin = true, allow = ["skills", "tools"] }}
bob = {{ secret = "{BOB}", namespaces = ["local"] }}
app = {{ secret = "{APP}", namespaces = ["local", "other"], allow = ["skills"] }}

[limits]
running-calls = 2
skill-depth = 3

[namespaces.other]
directory = "{SKILLS}"

[namespaces.local.http.shop]
url = "${{SHOP_URL}}"
headers = {{ X-Api-Key = "${{SHOP_KEY}}" }}
methods = ["GET", "POST"]
"""


@pytest.fixture(scope="session")
def shop():
    with running_shop() as server:
        yield server


@pytest.fixture(scope="session")
def model():
    with model_server() as server:
        yield server


@pytest.fixture(scope="session")
def provider():
    with running_provider() as server:
        yield server


@pytest.fixture(scope="session")
def acting(tmp_path_factory, shop, model, provider):
    folder = tmp_path_factory.mktemp("acting")
    shutil.copytree(SKILLS, folder / "skills")
    shutil.copy(component(SKILLS / "doer.py"), folder / "skills" / "built.wasm")
    env = {"SHOP_URL": shop.url, "SHOP_KEY": KEY, "LOG_LEVEL": "debug"}
    env["ACCESS__OIDC__ISSUER"] = provider.issuer
    config = f'{CONFIG}[models.default]\nsource = "big"\nurl = "{model.url}"\n'
    with running_host(folder, config=config, env=env) as host:
        host.http.headers["Authorization"] = f"Bearer {APP}"
        yield host
    assert KEY not in host.log() + host.output()
