"""What a real host costs when its network costs nothing. The client runs on the same cores."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

from . import calls, streams
from .model import write_model
from .served import HALVES, STEP_TIME, served


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tokens", "calls", "processes", "overlap"])
    parser.add_argument("--tokens", type=int, default=256, help="in each streamed reply")
    parser.add_argument("--calls", type=int, default=400, help="of the skill, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--processes", type=int, help="race so many server processes against one")
    parser.add_argument("--step-time", default="4", help="of the stand-in GPU, in milliseconds")
    parser.add_argument("--skill", type=Path, help="skills/extract.py, if it is already built")
    parser.add_argument("--profile", type=Path, help="a folder for py-spy's samples")
    options = parser.parse_args()
    if options.only == "processes" and not options.processes:
        parser.error("--only processes needs --processes N")
    with tempfile.TemporaryDirectory() as folder:
        model, skills = Path(folder, "model"), Path(folder, "skills")
        write_model(model)
        skills.mkdir()
        if options.only not in ("tokens", "overlap"):
            shutil.copyfile(options.skill or calls.built_skill(), skills / "extract.wasm")
        if options.only in (None, "overlap"):
            timed = partial(served, model, skills, [], None, **{STEP_TIME: options.step_time})
            with timed() as whole, timed(**{HALVES: "1"}) as halves:
                streams.compare(whole, halves, options.tokens, options.rounds)
        if options.only == "overlap":
            return
        with served(model, skills, ["--processes", "1"], options.profile) as host:
            if options.only in (None, "tokens"):
                streams.report(host, options.tokens, options.rounds)
            if options.only in (None, "calls"):
                calls.report(host, options.calls, options.rounds)
            if options.only in (None, "processes") and (count := options.processes):
                with served(model, skills, ["--processes", str(count)], None) as several:
                    calls.compare({1: host, count: several}, options.calls, options.rounds)


if __name__ == "__main__":
    main()
