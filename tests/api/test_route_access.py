"""Every route, with every kind of token.

Most requests name something that does not exist, so one that is let in fails quickly and
changes nothing.
"""

import httpx2
import pytest
from fastapi.routing import iter_route_contexts

from pharia_host.app import create_app
from pharia_host.config.settings import Settings
from pharia_host.csi.operations import HOST_OPERATIONS
from tests.api.conftest import ADMIN, SECRETS, TEAM, bearer

TOKENS = {"admin": ADMIN, "team": TEAM, **SECRETS, "unknown": "not-a-token", "none": None}

ANYONE = set(TOKENS)
TEAMS = {"admin", "team", "team-and-gone", "team-and-beta"}
UNLIMITED = TEAMS | {"misspelled", "beta", "chat"}
SKILLS, TOOLS, MODELS = TEAMS | {"skills"}, {"admin", "tools"}, TEAMS | {"models"}
WRITERS = {"admin", "indexer"}
READERS = TEAMS | WRITERS | {"documents"}
DEFAULT_MODEL = MODELS | {"beta", "chat"}

SKILL = "/v1/skills/{namespace}/{name}"
COLLECTION = "/v1/collections/{namespace}/{collection}"
CSI = "/csi/{version}/{function}"


def row(route, let_in, body=None, **path):
    return route, let_in, body, {"name": "x", "collection": "x", "index": "x", **path}


def csi(function, let_in, body):
    return [row(f"POST {CSI}", let_in, body, version=v, function=function) for v in ("v1", "v2")]


def model_rows(model, chatting, embedding):
    # The grant is checked before the values are, so no model has to run.
    bad = {"model": model, "params": {"temperature": -1}}
    chat, complete = {**bad, "messages": []}, {**bad, "prompt": "a"}
    question = {"type": "noul", "instructions": "?"}
    decision = {"model": model, "state": "a", "questions": dict.fromkeys("abcd", question)}
    hello = {"model": model, "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    response = {"model": model, "input": "a", "max_output_tokens": 1}
    prompt = {"model": model, "prompt": "a", "max_tokens": 1}
    return [
        row("POST /v1/chat/completions", chatting, {**hello, "n": 4}),
        row("POST /v1/chat/completions", chatting, {**hello, "stream": True}),
        row("POST /v1/responses", chatting, response),
        row("POST /v1/responses", chatting, {**response, "stream": True}),
        row("POST /v1/completions", chatting, prompt),
        row("POST /v1/completions", chatting, {**prompt, "stream": True}),
        row("POST /v1/embeddings", embedding, {"model": model, "input": list("abcd")}),
        row("POST /v1/rerank", chatting, {"model": model, "query": "", "documents": ["a"]}),
        row("POST /v1/systemone", chatting, decision),
        *csi("chat", chatting, [chat]),
        *csi("chat_stream", chatting, chat),
        *csi("complete", chatting, [complete]),
        *csi("completion_stream", chatting, complete),
        *csi("explain", chatting, [{"model": model, "prompt": "a", "target": "b"}] * 4),
        *csi("embed", embedding, [{"model": model, "texts": list("abcd")}]),
        *csi("rerank", chatting, [{"model": model, "query": "", "texts": ["a"]}]),
        *csi("document_window", chatting, [{"model": model}]),
        *csi("decide", chatting, [decision]),
        *(
            each
            for name in ("chunk", "chunk_with_offsets")
            for each in csi(
                name, chatting, [{"text": "a", "params": {"model": model, "max_tokens": 9}}]
            )
        ),
    ]


def document_rows(namespace, readers):
    place = {"namespace": namespace, "collection": "x"}
    reads = [f"GET {COLLECTION}/docs", f"GET {COLLECTION}/docs/{{name}}"]
    reads += [f"POST {COLLECTION}/indexes/{{index}}/search"]
    writes = [f"DELETE {COLLECTION}{end}" for end in ("", "/docs/{name}", "/indexes/{index}")]
    writes += [f"POST {COLLECTION}/docs", f"PUT {COLLECTION}/docs/{{name}}"]
    return [
        *(row(route, readers, {"query": "a"}, namespace=namespace) for route in reads),
        *(row(route, WRITERS, 0, namespace=namespace) for route in writes),
        *csi("search", readers, [{"index_path": {**place, "index": "x"}, "query": "a"}]),
        *csi("documents", readers, [{**place, "name": "x"}]),
        *csi("document_metadata", readers, [{**place, "name": "x"}]),
    ]


def namespace_rows(namespace, skills, tools):
    ends = ["POST /run", "POST /message-stream", "POST /debug", "GET /metadata"]
    ends += ["GET /openapi.json"]
    return [
        *(row(end.replace(" ", f" {SKILL}"), skills, {}, namespace=namespace) for end in ends),
        row("GET /v1/versions/{namespace}", skills, namespace=namespace),
        row("DELETE /cached_skills/{namespace}/{name}", {"admin"}, namespace=namespace),
        row("GET /v1/tools/{namespace}", tools, namespace=namespace),
        row("GET /v1/mcp_servers/{namespace}", tools, namespace=namespace),
        *csi("list_tools", tools, {"namespace": namespace}),
        *csi("invoke_tool", tools, {"namespace": namespace, "requests": []}),
        *(
            each
            for name in ("http", "store", "call_skill")
            for each in csi(name, {"admin"}, {"namespace": namespace, "requests": []})
        ),
    ]


OPEN = ["/health", "/ready", "/", "/static/{file}", "/skill.wit", "/api-docs", "/openapi.json"]
OPEN += ["/.well-known/oauth-protected-resource/mcp"]
BETA = {"admin", "beta", "team-and-beta"}
TABLE = [
    *(row(f"GET {path}", ANYONE, file="style.css") for path in OPEN),
    # A list answers whoever may use its kind, and shows them only what is theirs.
    row("GET /v1/skills", UNLIMITED | {"skills"}),
    row("GET /v1/jobs", UNLIMITED | {"skills"}),
    *(row(f"{verb} /v1/jobs/{{id}}", UNLIMITED | {"skills"}, id="x") for verb in ("GET", "DELETE")),
    row("GET /cached_skills", UNLIMITED | {"skills"}),
    row("POST /mcp", UNLIMITED | {"skills"}, {"jsonrpc": "2.0", "id": 1, "method": "ping"}),
    row("GET /v1/models", UNLIMITED | {"models"}),
    row("GET /v1/models/{name}", UNLIMITED | {"models"}),
    row("GET /v1/collections", UNLIMITED | READERS),
    *namespace_rows("team", SKILLS, TOOLS),
    *namespace_rows("test-beta", BETA, {"admin"}),
    *namespace_rows("local", {"admin"}, {"admin"}),
    *namespace_rows("taem", {"admin"}, {"admin"}),
    *model_rows("default", DEFAULT_MODEL, MODELS),
    *model_rows("secret", {"admin"}, {"admin"}),
    *csi("select_language", DEFAULT_MODEL, []),
    *csi("read", READERS | {"beta", "chat"}, []),
    *csi("render", READERS | {"beta", "chat"}, []),
    *csi("cite", {"admin"}, [{"pages": {}}]),
    row("POST /v1/marks", READERS | {"beta", "chat"}, {"files": [], "quotes": []}),
    *csi("locate", READERS | {"beta", "chat"}, []),
    *csi("caller", {"admin"}, [{}]),
    *csi("user", {"admin"}, [{}]),
    *document_rows("open", READERS),
    *document_rows("closed", WRITERS),
]


def test_every_route_and_csi_operation_has_a_row():
    routes = iter_route_contexts(create_app(Settings()).routes)
    served = {f"{method} {r.path_format}" for r in routes for method in r.methods - {"HEAD"}}
    assert {route for route, *_ in TABLE} == served
    assert {path["function"] for *_, path in TABLE if "function" in path} == set(HOST_OPERATIONS)


@pytest.mark.parametrize("token", TOKENS)
def test_a_token_is_let_in_where_the_table_says_and_nowhere_else(guarded, token):
    headers = bearer(TOKENS[token]) if TOKENS[token] else {}
    wrong = []
    with httpx2.Client(base_url=guarded.url, headers=headers, timeout=60, trust_env=False) as http:
        for route, let_in, body, path in TABLE:
            method, url = route.format(**path).split()
            reply = http.request(method, url, json=body)
            # A stream of the CSI has answered 200 by the time that it is refused.
            refused = reply.status_code == (401 if token == "none" else 403) or (
                url.endswith("_stream") and "is not granted" in reply.text
            )
            if refused == (token in let_in) or reply.status_code == 503:
                wrong.append((method, url, body, reply.status_code, reply.text[:200]))
    assert wrong == []
