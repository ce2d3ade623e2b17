"""`python -m pharia_skill.cli`."""

from . import main

main(prog_name="pharia-skill")
