import pytest

from tests.support.hosts import eventually

pytestmark = pytest.mark.services


@pytest.mark.parametrize("tag", ["<object data='{}'></object>", "<img src='{}'>"])
def test_another_sites_page_cannot_embed_an_address(scripted, page, tag):
    address = f"{scripted.url}/v1/collections"
    assert scripted.http.get(address).is_success
    page.goto(f"{scripted.shop.url}/orders/7")
    before = len(scripted.records())
    page.set_content(tag.format(address))

    def statuses():
        return {r["status"] for r in scripted.records()[before:] if r.get("status", 200) != 200}

    assert eventually(statuses, 30) == {403}
