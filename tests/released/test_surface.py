"""A program that follows the manual keeps working.

To break one, where users gain by it, delete its name from `surface.txt` and give the upgrade step
in CHANGELOG.md.
"""

from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

from tests.released.surface import EXPORTING, surface

RELEASED = Path(__file__).with_name("surface.txt").read_text().splitlines()
CSI_FUNCTIONS = """
complete chat explain embed decide chunk chunk_with_offsets select_language search documents
document_metadata invoke_tool list_tools completion_stream chat_stream
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_every_name_that_the_released_manual_shows_or_pharia_has_is_still_there():
    lines = (line.split(": ") for line in RELEASED)
    promised = {(place, name) for place, names in lines for name in names.split()}
    assert promised - {(place, name) for place, name, _ in surface()} == set()


def test_every_released_csi_function_has_its_route(host):
    for version in ("v1", "v2"):
        for function in CSI_FUNCTIONS.split():
            response = host.http.post(f"/csi/{version}/{function}", json=0)
            assert response.status_code == 422, (function, response.text)


def test_no_two_public_types_share_a_name_unless_they_do_in_pharias_sdk():
    types = defaultdict(set)
    for module in map(import_module, EXPORTING):
        for name in module.__all__:
            if isinstance(value := getattr(module, name), type):
                types[name].add(value)
    shared = {name for name, found in types.items() if len(found) > 1}
    assert shared <= {"MessageAppend", "MessageBegin", "Reasoning"}
