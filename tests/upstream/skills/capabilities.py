"""A function skill for pharia-skill 0.20.0. Its input names the task to run.

It also runs outside a component: `python capabilities.py NAMESPACE` answers each line of input
through that package's `DevCsi`.
"""

import json
import os
import random
import socket
import sys
import time
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

import pharia_skill as ps


class Input(BaseModel):
    task: str
    arguments: dict[str, Any] = {}


class Output(BaseModel):
    result: Any


def tokens(logprobs):
    return [
        {
            "token": list(entry.sampled.token),
            "logprob": entry.sampled.logprob,
            "top": len(entry.top),
        }
        for entry in logprobs
    ]


def complete(csi, prompt, top=None, **params):
    logprobs = ps.TopLogprobs(top) if top else "no"
    reply = csi.complete("default", prompt, ps.CompletionParams(logprobs=logprobs, **params))
    return [reply.text, reply.finish_reason, tokens(reply.logprobs), reply.usage]


def complete_batch(csi, prompts, **params):
    requests = [ps.CompletionRequest("default", p, ps.CompletionParams(**params)) for p in prompts]
    return [reply.text for reply in csi.complete_concurrent(requests)]


def completion_stream(csi, prompt, **params):
    with csi.completion_stream("default", prompt, ps.CompletionParams(**params)) as reply:
        return [[event.text for event in reply.stream()], reply.finish_reason(), reply.usage()]


def chat(csi, text, model="default", **params):
    messages = [ps.Message.system("Be brief."), ps.Message.user(text)]
    reply = csi.chat(model, messages, ps.ChatParams(**params))
    return [reply.message, reply.finish_reason, tokens(reply.logprobs), reply.usage]


def chat_stream(csi, text, **params):
    messages = [ps.Message.system("Be brief."), ps.Message.user(text)]
    with csi.chat_stream("default", messages, ps.ChatParams(**params)) as reply:
        pieces = [event.content for event in reply.stream()]
        return [reply.role, pieces, reply.finish_reason(), reply.usage()]


def chunk(csi, text, max_tokens, overlap=0):
    return csi.chunk(text, ps.ChunkParams("default", max_tokens, overlap))


def explain(csi, prompt, target):
    return csi.explain(prompt, target, "default", ps.Granularity.WORD)


def language(csi, text):
    return csi.select_language(text, [ps.Language.English, ps.Language.German])


def search(csi, query, filtered=False, dated=False):
    filters = []
    if filtered:
        filters += [
            ps.With([ps.MetadataFilter("year", ps.GreaterThan(2000))]),
            ps.WithOneOf([ps.MetadataFilter("kind", ps.EqualTo(v)) for v in ("fact", 7, True)]),
            ps.Without([ps.MetadataFilter("kind", ps.IsNull())]),
        ]
    if dated:
        after = ps.After(datetime(2020, 1, 1, tzinfo=UTC))
        filters.append(ps.With([ps.MetadataFilter("written", after)]))
    return csi.search(ps.IndexPath("peer", "facts", "default"), query, 5, None, filters)


def document(csi, name):
    path = ps.DocumentPath("peer", "facts", name)
    return [csi.document(path).text, csi.document_metadata(path)]


def tools(csi):
    return csi.list_tools()


def invoke(csi, tool, arguments):
    try:
        return csi.invoke_tool(tool, **arguments).text()
    except ps.ToolError as error:
        return {"caught": error.message}


def tool_loop(csi, text, model="default", **params):
    messages = [ps.Message.user(text)]
    with csi.chat_stream(model, messages, ps.ChatParams(**params), tools=["add"]) as reply:
        return [reply.consume_message().content, messages]


def python(csi, code):
    """Run `code`, which may use this module's imports and sets `result`."""
    modules = (json, os, random, socket, sys, time)
    scope = {"csi": csi, "ps": ps, **{module.__name__: module for module in modules}}
    exec(code, scope)
    return scope.get("result")


@ps.skill
def capabilities(csi: ps.Csi, input: Input) -> Output:
    """Try one capability of the host."""
    return Output(result=globals()[input.task](csi, **input.arguments))


if __name__ == "__main__":
    from pharia_skill.testing import DevCsi

    dev = DevCsi(namespace=sys.argv[1])
    for line in sys.stdin:
        try:
            answer = capabilities(dev, Input.model_validate_json(line)).model_dump_json()
        except Exception as error:
            answer = json.dumps({"error": str(error)})
        print(answer, flush=True)
