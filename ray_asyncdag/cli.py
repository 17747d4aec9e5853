"""The `ray-asyncdag` command."""

import argparse
import importlib.util
import os
import runpy
import signal
import sys
from multiprocessing import spawn
from typing import Any

import ray_asyncdag

_EXIT_CODES = {
    TimeoutError: 1,
    ValueError: 2,
    PermissionError: 3,
    ray_asyncdag.UnsupportedRayError: 4,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="ray-asyncdag")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run an unchanged Ray script on this engine")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module instead")
    run.add_argument("script", help="the Python file to run, or with -m the module")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    wait = commands.add_parser(
        "wait",
        help="wait until a cluster can schedule work",
        epilog="Exits with 0 when it can, 1 on a timeout, 2 on bad usage, 3 if the token is "
        "refused, and 4 if this Ray cannot be probed. The token is read as Ray reads it.",
    )
    wait.add_argument("--address", help="HOST:PORT; by default RAY_ADDRESS or 127.0.0.1:6379")
    wait.add_argument("--timeout", type=float, default=300, help="in seconds; by default 300")
    wait.add_argument(
        "--node",
        action="append",
        default=[],
        help="a node's id, name or address; by default the head",
    )
    parsed = parser.parse_args()
    if parsed.command == "wait":
        _wait(parsed)
    elif not parsed.is_module and not os.path.exists(parsed.script):
        run.error(f"no such script: {parsed.script}")
    else:
        # Taken from argv, because argparse drops a leading "--".
        _run_script(sys.argv[sys.argv.index(parsed.script, 2) :], parsed.is_module)


def _wait(parsed: argparse.Namespace) -> None:
    # As a container's first process it would otherwise ignore SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        ray_asyncdag.wait_until_schedulable(
            parsed.timeout, address=parsed.address, nodes=parsed.node
        )
    except tuple(_EXIT_CODES) as error:
        print(f"ray-asyncdag wait: {error}", file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))


def _run_script(argv: list[str], is_module: bool) -> None:
    """As `python SCRIPT ARGUMENTS...` or `python -m MODULE ARGUMENTS...` would."""
    _install_with_children()
    sys.argv = argv
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(argv[0]))
    if not is_module:
        runpy.run_path(argv[0], run_name="__main__")
    elif importlib.util.find_spec(argv[0].partition(".")[0]) is None:
        sys.exit(f"ray-asyncdag run: no such module: {argv[0]}")
    else:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


class _InstallsWhenLoaded:
    def __reduce__(self) -> tuple[Any, ...]:
        return _install_with_children, ()


def _install_with_children() -> None:
    """A child that `multiprocessing` spawns loads this data before it imports the script."""
    ray_asyncdag.install()
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), __name__: _InstallsWhenLoaded()}
