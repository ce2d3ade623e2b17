import json
import threading

import pytest

from pharia_host.json_text import has_more_values, write_json_apart
from pharia_skill.csi.inference import Embeddings, TokenUsage
from pharia_skill.csi.wire import encode


@pytest.mark.anyio
@pytest.mark.parametrize(("rows", "on_the_loop"), [(2, True), (2_000, False)])
async def test_a_large_result_is_written_off_the_event_loop_and_alike(rows, on_the_loop):
    threads = []

    def write(result):
        threads.append(threading.current_thread())
        return {'a "key"': encode(result), "none": [], "nan": [float("nan")]}

    vectors = [[0.5, n] * 8 for n in range(rows)]
    text = await write_json_apart(Embeddings(vectors, TokenUsage(3, 0)), write)
    result = {"vectors": vectors, "usage": {"prompt": 3, "completion": 0}}
    assert json.loads(text) == {'a "key"': result, "none": [], "nan": [None]}
    assert (threads == [threading.current_thread()]) == on_the_loop


def test_values_are_counted_through_every_container():
    value = {"a": [1, "two", None], "b": TokenUsage(1, 2)}
    assert (has_more_values(value, 7), has_more_values(value, 8)) == (True, False)
