from . import main

main(prog_name="pharia-host")
