"""transformers' `generate` behind a chat route: `python -m ...generate_server FOLDER PORT`.

Requests that arrive together form one padded batch. A schema is enforced by the same library as
in the host, so that both do the same job.
"""

import json
import sys
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch
import transformers
from llguidance import LLMatcher, LLTokenizer

from .workloads import Json

GATHERING = 0.02


class Generator:
    def __init__(self, folder: str) -> None:
        library: Any = transformers
        self._tokenizer = library.AutoTokenizer.from_pretrained(folder, padding_side="left")
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = torch.bfloat16 if self._device == "cuda" else torch.float32
        self._model = library.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._model.to(self._device)
        self._end = self._tokenizer.eos_token_id
        definition = self._tokenizer.backend_tokenizer.to_str()
        self._vocabulary = LLTokenizer(definition, self._model.config.vocab_size, self._end)

    def replies(self, requests: list[Json]) -> list[Json]:
        chats = [request["messages"] for request in requests]
        inputs = self._tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(self._device)
        start = inputs.input_ids.shape[1]
        matchers = [self._matcher(request) for request in requests]

        def constrain(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            for matcher, row, scores in zip(matchers, tokens, logits, strict=True):
                if matcher is None:
                    continue
                if len(row) > start and not matcher.is_stopped():
                    matcher.consume_token(int(row[-1]))
                banned = np.frombuffer(matcher.compute_logit_bias(), np.uint8) == 0
                scores.masked_fill_(torch.from_numpy(banned).to(scores.device), -torch.inf)
            return logits

        outputs = self._model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max(request["max_tokens"] for request in requests),
            logits_processor=[constrain],
        )
        return [self._reply(row[start:].tolist()) for row in outputs]

    def _matcher(self, request: Json) -> LLMatcher | None:
        if "response_format" not in request:
            return None
        grammar = LLMatcher.grammar_from_json_schema(
            request["response_format"]["json_schema"]["schema"],
            {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
        return LLMatcher(self._vocabulary, grammar)

    def _reply(self, tokens: list[int]) -> Json:
        if self._end in tokens:
            tokens = tokens[: tokens.index(self._end) + 1]
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return {
            "choices": [{"message": {"content": text}}],
            "usage": {"completion_tokens": len(tokens)},
        }


def main(folder: str, port: int) -> None:
    generator = Generator(folder)
    waiting: SimpleQueue[tuple[Json, Future[Json]]] = SimpleQueue()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._send({"data": [{"id": folder}]})

        def do_POST(self) -> None:
            reply: Future[Json] = Future()
            waiting.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), reply))
            self._send(reply.result())

        def _send(self, body: Json) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    threading.Thread(target=Server(("127.0.0.1", port), Handler).serve_forever, daemon=True).start()
    while True:
        batch = [waiting.get()]
        try:
            while True:
                batch.append(waiting.get(timeout=GATHERING))
        except Empty:
            requests, futures = zip(*batch, strict=True)
        for future, reply in zip(futures, generator.replies(list(requests)), strict=True):
            future.set_result(reply)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
