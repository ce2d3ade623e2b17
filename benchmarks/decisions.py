"""What sways a chat model's decisions, and what more questions about one state cost.

python -m benchmarks.decisions [--model ID_OR_FOLDER] [--only bias|cost]

`cost` takes a Decision 2.0 checkpoint too.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase

from pharia_host.caller import Caller
from pharia_host.config.settings import Settings
from pharia_host.engine import jobs
from pharia_host.engine.client import Engine
from pharia_host.inference.checkpoints import fetch_tokenizer, fetch_weights, open_files
from pharia_host.inference.decisions import Likelihoods, QuestionRequest, wordings
from pharia_host.inference.plan import Planner
from pharia_host.inference.service import Inference
from pharia_skill import Choice, Message
from pharia_skill.csi.decisions import DecisionRequest, Question, YesNo

from .decision_cases import TASKS

CALLER = Caller()
METHODS = ("letter of a listed option", "likelihood", "likelihood per token", "csi.decide")
STATE_TOKENS = 1000
ROUNDS = 5


async def picks(model: Likelihoods, state: str, ask: object, options: list[str]) -> list[str]:
    """The option that each of `METHODS` picks."""
    letters = ascii_uppercase[: len(options)]
    listed = "\n".join(map("{}. {}".format, letters, options))
    text = f"Text:\n{state}\n\nQuestion: {ask}\n{listed}\nAnswer with the letter."
    prompt = model.planner.answer_prompt([Message.user(text)]) + model.tokenizer.encode("Answer:")
    candidates = [model.tokenizer.encode(f" {letter}")[-1] for letter in letters]
    job = jobs.ScoreTokens(model.model, prompt, len(prompt), candidates=candidates)
    asked = QuestionRequest(model.model, state, Choice(str(ask), options), CALLER)
    by_letter, (measured, _) = await asyncio.gather(model.engine.score(job), model.measure(asked))
    scores = (
        by_letter.candidates,
        [sum(option.given_state) for option in measured],
        [statistics.fmean(option.given_state) for option in measured],
        [option.gain for option in measured],
    )
    return [options[row.index(max(row))] for row in scores]


async def count(model: Likelihoods) -> tuple[Counter[tuple[str, str]], Counter[str]]:
    hits, trials = Counter[tuple[str, str]](), Counter[str]()

    def note(measure: str, outcomes: Sequence[bool]) -> None:
        trials[measure] += 1
        hits.update((measure, name) for name, hit in zip(METHODS, outcomes, strict=True) if hit)

    for task in TASKS:
        ask, options = task.question.instructions, wordings(task.question)
        for right, states in enumerate(task.states):
            for state in states:
                usual = await picks(model, state, ask, options)
                note("right", [pick == options[right] for pick in usual])
                turned = await picks(model, state, ask, options[::-1])
                note("changed by order", [a != b for a, b in zip(usual, turned, strict=True)])
                for at, wordy in enumerate(task.wordy or ()):
                    padded = [*options[:at], wordy, *options[at + 1 :]]
                    now = [padded.index(pick) for pick in await picks(model, state, ask, padded)]
                    moved = [a != options.index(b) for a, b in zip(now, usual, strict=True)]
                    note("changed by length", moved)
                    which = "the right" if at == right else "a wrong"
                    note(f"right, {which} option long", [pick == right for pick in now])
    return hits, trials


async def bias(source: str) -> None:
    settings, files = Settings(), open_files(source)
    fetch_tokenizer(files)
    fetch_weights(files)
    spec, engine = jobs.ModelSpec("model", files.folder), Engine(settings.engine)
    try:
        info = await engine.load(spec)
        hits, trials = await count(Likelihoods(engine, Planner(spec, info, settings.limits, None)))
    finally:
        await engine.close()
    print(f"| method | {' | '.join(f'{measure} (of {n})' for measure, n in trials.items())} |")
    print("| --- " * (len(trials) + 1) + "|")
    for method in METHODS:
        print(f"| {method} | {' | '.join(str(hits[measure, method]) for measure in trials)} |")


async def cost(source: str) -> None:
    questions: list[Question] = [task.question for task in TASKS]
    questions.append(YesNo("Does the text name a city?"))
    sentences = [state for task in TASKS for states in task.states for state in states] * 3
    inference = Inference(Settings.model_validate({"models": {"model": source}}))
    try:
        tokenizer = await inference.tokenizer("model")

        async def seconds(asked: list[Question], number: int) -> float:
            # A namespace of its own keeps each request from finding anything in the cache.
            caller = Caller(f"{len(asked)}-{number}")
            text = " ".join(random.Random(number).sample(sentences, len(sentences)))
            state = tokenizer.decode(tokenizer.encode(text).ids[:STATE_TOKENS])
            request = DecisionRequest("model", state, {str(n): q for n, q in enumerate(asked)})
            began = time.perf_counter()
            await inference.decide(request, caller)
            return time.perf_counter() - began

        await seconds(questions[:1], -1)
        rounds = [
            (await seconds(questions[:1], number), await seconds(questions, number))
            for number in range(ROUNDS)
        ]
    finally:
        await inference.close()
    one, ten = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"On a state of {STATE_TOKENS:,} tokens, one question takes {one:.2f} s and "
        f"{len(questions)} take {ten:.2f} s: {ten / one:.2f} times as long (target: at most 2.5)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=("bias", "cost"))
    arguments = parser.parse_args()
    for part in (cost, bias):
        if arguments.only in (None, part.__name__):
            asyncio.run(part(arguments.model))


if __name__ == "__main__":
    main()
