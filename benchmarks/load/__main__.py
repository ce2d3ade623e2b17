"""`python -m benchmarks.load [--hostile]`. Exits 1 if a target is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

from . import hostile, swap

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Many callers across a tag swap, or:")
    parser.add_argument("--hostile", action="store_true", help="costly inputs and engine faults")
    parser.add_argument("--calls", type=int, default=50_000, help="ordinary calls beside them")
    parser.add_argument("--only", default="", help="only the inputs whose name matches this")
    parser.add_argument("--alone", action="store_true", help="only large files and texts, once")
    parser.add_argument("--scale", type=int, default=1, help="so many times as much of those")
    parser.add_argument("--cap", type=float, default=2.5, help="GB at which the host is killed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        chosen = options.only, options.scale, options.cap * 1e9
        if options.alone:
            sys.exit(not hostile.alone(folder, *chosen))
        if options.hostile:
            sys.exit(not hostile.main(folder, options.calls, *chosen))
        sys.exit(not swap.main(folder))
