import re
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher, LLParserLimits
from tokenizers import Tokenizer

from pharia_host.constraints.json.schema import Schema
from pharia_host.engine import grammars
from pharia_host.engine.jobs import Sampling
from pharia_host.errors import InvalidRequest
from tests.support.checkpoints import SMOL, tiny_checkpoint

from .reference import engine_for, generate, reply, tokens

END, STOP, CALL = 256, 257, 258
FORM = 'start: "name=" /[a-z]{3}/ ", colour=" ("red" | "green") "."'


@pytest.fixture(scope="module")
def engine(tiny):
    return engine_for(tiny)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.from_file(str(tiny / "tokenizer.json"))


def warm(grammar, seed, max_tokens=40, stops=(END, STOP)):
    return generate(tokens(5), max_tokens, stops, grammar=grammar, sampling=Sampling(5, seed=seed))


def test_each_request_in_a_batch_follows_its_own_grammar(engine, tokenizer, reference):
    patterns = ["[0-9]{5}", "(ab|cd){2,4}x", "[äöü]{3}"]
    free = generate(tokens(5))
    *replies, plain = engine.run(*(warm(f"start: /{p}/", 0) for p in patterns), free)
    for pattern, steps in zip(patterns, replies, strict=True):
        assert re.fullmatch(pattern, tokenizer.decode(reply(steps)))
        assert steps[-1].finish == "stop"
    reference.check(free, plain)


def test_forced_tokens_take_no_step_and_change_no_token(tiny, tokenizer, reference):
    prompt, engine = tokens(20), engine_for(tiny, guess_tokens=0)
    fast, slow = engine.run(*(generate(prompt, 40, grammar=FORM, logprobs=n) for n in (None, 0)))
    found = reply(fast)
    assert re.fullmatch(r"name=[a-z]{3}, colour=(red|green)\.", tokenizer.decode(found))
    # With logprobs, the forced end of the reply takes one more pass to be scored.
    assert (len(fast), len(slow)) == (4, 5)
    assert reply(slow) == found
    rows = reference.logprobs(prompt + found)[len(prompt) - 1 : -1]
    expected = [row[token] for row, token in zip(rows, found, strict=True)]
    assert [entry.logprob for step in slow for entry in step.logprobs] == pytest.approx(
        expected, abs=1e-3
    )
    letters = tokenizer.encode("abcdefghijklmnopqrstuvwxyz").ids
    assert found[5:8] == [letters[row[letters].argmax()] for row in rows[5:8]]


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize(("limit", "text", "finish"), [(4, "hell", "length"), (5, "hello", "stop")])
def test_forced_text_ends_at_max_tokens(engine, tokenizer, logprobs, limit, text, finish):
    [steps] = engine.run(generate([1], limit, grammar='start: "hello"', logprobs=logprobs))
    assert (tokenizer.decode(reply(steps)), steps[-1].finish) == (text, finish)


def test_any_stop_token_may_end_a_reply_but_only_where_the_grammar_accepts(engine):
    replies = [
        reply(steps) for steps in engine.run(*(warm("start: /a{3,}/", s) for s in range(30)))
    ]
    assert min(map(len, replies)) == 4
    assert {found[-1] for found in replies} == {END, STOP}


def test_a_stop_token_that_is_also_text_cannot_cut_a_reply_short(engine, tokenizer):
    [b] = tokenizer.encode("b").ids
    for steps in engine.run(*(warm("start: /[ab]{6}/", seed, stops=[b]) for seed in range(5))):
        assert tokenizer.decode(reply(steps)) == "aaaaaa"


def test_a_marker_comes_by_its_id_and_never_by_its_spelling(engine, tokenizer):
    grammar = f'start: <[{CALL}]> "<call><end>" /[xy]/ <[{STOP}]>'
    [steps] = engine.run(warm(grammar, 0))
    first, *text, last = reply(steps)
    assert (first, last, steps[-1].finish) == (CALL, STOP, "stop")
    assert max(text) < 256
    assert re.fullmatch("<call><end>[xy]", tokenizer.decode(text))


def test_free_text_holds_no_marker_and_no_row_without_a_token(engine):
    replies = engine.run(*(warm(r"start: /(.|\n)*/", seed, 100, stops=()) for seed in range(10)))
    assert max(max(reply(steps)) for steps in replies) < 256


@pytest.mark.parametrize("grammar", ["start: missing", "start: /(/", "{", "", "start: <[9999]>"])
def test_a_bad_grammar_is_refused_before_any_token(engine, grammar):
    [[error]] = engine.run(warm(grammar, 0))
    assert isinstance(error, InvalidRequest)
    assert "constraint" in str(error)


def test_a_matcher_that_gives_up_mid_reply_fails_only_its_request(tiny, reference, monkeypatch):
    monkeypatch.setattr(grammars, "PARSER_LIMITS", LLParserLimits(max_items_in_row=30))
    ambiguous = 'start: x\nx: x x | "a" | "b"'
    other = generate(tokens(5), 300)
    job = generate([1], 300, grammar=ambiguous)
    (*steps, error), plain = engine_for(tiny).run(job, other)
    assert reply(steps)
    assert isinstance(error, InvalidRequest)
    reference.check(other, plain)


def test_a_grammar_is_compiled_once_and_holds_up_no_other_job(tiny, reference, monkeypatch):
    compiled, release, matcher = [], threading.Event(), grammars.LLMatcher

    def slowly(tokenizer, grammar, **options):
        compiled.append(grammar)
        assert release.wait(60)
        return matcher(tokenizer, grammar, **options)

    monkeypatch.setattr(grammars, "LLMatcher", slowly)
    engine = engine_for(tiny)
    waiting = engine.submit(warm(FORM, 0))
    reference.check_all(engine, generate(tokens(5)))
    release.set()
    assert reply(*engine.wait(waiting)) == reply(*engine.run(warm(FORM, 0)))
    assert compiled == [FORM]


def test_a_grammar_needs_a_tokenizer(tmp_path):
    [[error]] = engine_for(tiny_checkpoint(tmp_path)).run(warm(FORM, 0))
    assert "tokenizer.json" in str(error)


def test_a_begun_reply_goes_on_as_the_whole_one_did(engine):
    job = warm("start: /[a-z]{12}/", seed=1)
    [whole] = map(reply, engine.run(job))
    [rest] = engine.run(replace(job, begun=whole[:5]))
    assert (reply(rest), rest[-1].finish) == (whole[5:], "stop")


@pytest.mark.parametrize("pattern", ["^[a-z ]+$", "^[a-z]{1,12}$", "^[\\w-]+$", "^[a-y ]+$", "q"])
def test_slices_of_the_vocabulary_change_no_mask(sliced, pattern):
    grammar = Schema({"type": "string", "pattern": pattern}).grammar
    with_slices, without = (LLMatcher(vocabulary, grammar) for vocabulary in sliced)
    for token in sliced[0].tokenize_str('"quite'):
        assert with_slices.consume_token(token)
        assert without.consume_token(token)
        assert with_slices.compute_bitmask() == without.compute_bitmask()


@pytest.fixture(scope="module")
def sliced():
    folder = Path(hf_hub_download(SMOL, "tokenizer.json")).parent
    vocabulary = grammars.Grammars(folder, 49_152).vocabulary.tokenizer
    return vocabulary, vocabulary.with_slices([])
