"""The `ray-asyncdag` command."""

import argparse
import os
import runpy
import sys

from ray_asyncdag.installation import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="ray-asyncdag")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run an unchanged Ray script on this engine")
    run.add_argument("script", help="the Python file to run")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    parsed = parser.parse_args()
    if not os.path.exists(parsed.script):
        run.error(f"no such script: {parsed.script}")
    # Taken from argv, because argparse drops a leading "--".
    _run_script(sys.argv[sys.argv.index(parsed.script, 2) :])


def _run_script(argv: list[str]) -> None:
    """As `python SCRIPT ARGUMENTS...` would."""
    install()
    sys.argv = argv
    sys.path[0] = os.path.dirname(os.path.realpath(argv[0]))
    runpy.run_path(argv[0], run_name="__main__")
