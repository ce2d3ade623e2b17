"""Ask a `ChatModel`, and stand in for its engine where a test needs certain words."""

import math
import random
from collections import Counter

from pharia_host.caller import Caller
from pharia_host.config.limits import Limits
from pharia_host.engine.grammars import Grammars
from pharia_host.engine.jobs import ModelInfo, ModelSpec, Scores, Step, TokenLogprobs
from pharia_host.inference.local import ChatModel
from pharia_host.text.tokenizer import Tokenizer
from pharia_skill import ChatParams, ChatRequest, CompletionParams, CompletionRequest, Message
from pharia_skill.csi.inference.streams import join_chat, join_completion


async def chat_events(backend, messages="Hello", live=True, **params):
    messages = [Message.user(messages)] if isinstance(messages, str) else messages
    request = ChatRequest("model", messages, ChatParams(**params))
    return [event async for event in await backend.chat_stream(request, Caller(), live=live)]


async def chat(backend, messages="Hello", **params):
    return join_chat(await chat_events(backend, messages, live=False, **params))


async def complete(backend, prompt="Hello", **params):
    request = CompletionRequest("model", prompt, CompletionParams(**params))
    return join_completion(
        [event async for event in await backend.completion_stream(request, Caller())]
    )


class Forbidden(Exception):
    """The grammar does not allow what the script says."""


class ScriptedEngine:
    """Answers each job with the next of `texts`, under the real engine's grammar masks."""

    def __init__(self, folder, texts):
        self.tokenizer = Tokenizer(folder)
        self.texts = list(texts)
        self.jobs = []
        self._grammars = Grammars(folder, self.tokenizer.raw.get_vocab_size())

    @property
    def prompt(self):
        return self.tokenizer.raw.decode(self.jobs[-1].prompt, skip_special_tokens=False)

    def matcher(self, job):
        return job.grammar and self._grammars.matcher(job.grammar, job.stop_tokens).result()

    async def score(self, job):
        scored = [TokenLogprobs(-9.0, [])] * (len(job.tokens) - job.start)
        return Scores(scored, [-9.0] * len(job.candidates))

    async def generate(self, job):
        self.jobs.append(job)
        matcher = self.matcher(job)
        for token in job.begun if matcher else ():
            matcher.consume(token)
        if len(job.begun) == job.max_tokens or (matcher and matcher.finished):
            yield Step([], None, "stop" if matcher.finished else "length")
            return
        tokens = self.tokenizer.encode(self.texts.pop(0) if self.texts else "")
        room = job.max_tokens - len(job.begun)
        held, scores = [], []
        for count, token in enumerate([*tokens, min(job.stop_tokens)], 1):
            if matcher and not matcher.allowed()[token // 8] >> token % 8 & 1:
                raise Forbidden(self.tokenizer.raw.decode(tokens[:count], False))
            stops = token in job.stop_tokens
            if matcher and not stops:
                matcher.consume(token)
                stops = matcher.finished
            finish = "stop" if stops else "length" if count == room else None
            held, scores = [*held, token], [*scores, TokenLogprobs(-float(count), [])]
            if finish or len(held) >= job.gather:
                yield Step(held, None if job.logprobs is None else scores, finish)
                held, scores = [], []
            if finish:
                return


class BelievingEngine(ScriptedEngine):
    """Without a mask, it would write each text of `beliefs` with the probability given there."""

    def __init__(self, folder, beliefs):
        super().__init__(folder, [])
        self.beliefs = beliefs

    def _logprobs(self, reply, token=None, top=None):
        odds, written = Counter(), self.tokenizer.raw.decode(reply)
        usual = {text: self.tokenizer.encode(text) for text in self.beliefs}
        # A text whose own tokens went another way is out, unless a mask has left no other.
        strayed = all(tokens[: len(reply)] != reply for tokens in usual.values())
        for text, probability in self.beliefs.items():
            tokens = usual[text]
            if strayed and text.startswith(written):
                tokens = reply + self.tokenizer.encode(text[len(written) :])
            if tokens[: len(reply)] == reply and len(tokens) > len(reply):
                odds[tokens[len(reply)]] += probability
        ranked = [(own, math.log(p / odds.total())) for own, p in odds.most_common()]
        return TokenLogprobs(dict(ranked).get(token, -30.0), ranked[:top])

    async def score(self, job):
        start = len(self.jobs[-1].prompt)
        places = range(job.start, len(job.tokens))
        return Scores(
            [self._logprobs(job.tokens[start:n], job.tokens[n], job.top) for n in places], []
        )

    async def generate(self, job):
        self.jobs.append(job)
        matcher, reply, pick = self.matcher(job), list(job.begun), random.Random(job.sampling.seed)
        for token in reply:
            matcher.consume(token)
        while not matcher.finished:
            mask, ranked = matcher.allowed(), self._logprobs(reply).top
            odds = {t: math.exp(p) for t, p in ranked if mask[t // 8] >> t % 8 & 1}
            if not odds:
                raise Forbidden(self.tokenizer.raw.decode(reply))
            token = max(odds, key=odds.get)
            if job.sampling.temperature:
                (token,) = pick.choices(list(odds), list(odds.values()))
            row = self._logprobs(reply, token, job.logprobs)
            yield Step([token], None if job.logprobs is None else [row])
            reply.append(token)
            matcher.consume(token)
        yield Step([], None, "stop")


def scripted(folder, *texts, format=None, context=4096):
    """A backend on the tokenizer in `folder`, and its engine."""
    return _on(ScriptedEngine(folder, texts), folder, format, context)


def believing(folder, beliefs):
    return _on(BelievingEngine(folder, beliefs), folder, None, 4096)


def _on(engine, folder, format, context):
    info = ModelInfo(context, engine.tokenizer.raw.get_vocab_size(), "cpu", "float32")
    return ChatModel(engine, ModelSpec("model", folder), info, Limits(), format), engine
