"""Raises KeyboardInterrupt at each line of the package that an action runs, one line at a time."""

import collections
import contextlib
import dis
import linecache
import sys

import ray_asyncdag

PACKAGE = ray_asyncdag.__path__[0]
# How Python begins to leave a `with` block.
LEAVING = {"LOAD_CONST", "PUSH_EXC_INFO", "SWAP", "WITH_EXCEPT_START"}


def may_be_interrupted(frame):
    """A tracer also stops at two kinds of place where Python never handles a signal."""
    step = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
    return step != "NOP" and not (line.startswith(("with ", "async with ")) and step in LEAVING)


def traced(action, on_line):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and may_be_interrupted(frame):
            on_line((frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)


def interrupt_each_line(scenario, visits=2):
    """`scenario(interrupted)` sets up, calls `interrupted(action)` once, and checks what is left.

    Each line is interrupted at its first few visits. Returns how many interrupts were raised.
    """
    scenario(lambda action: action())
    lines = collections.Counter()
    scenario(lambda action: traced(action, lambda line: lines.update([line])))
    raised = []
    for target, visit in [(line, n) for line in lines for n in range(min(lines[line], visits))]:
        left = [visit]

        def on_line(line, target=target, left=left):
            left[0] -= line == target
            if left[0] < 0:
                raised.append(target)
                raise KeyboardInterrupt

        def interrupted(action, on_line=on_line):
            with contextlib.suppress(KeyboardInterrupt):
                traced(action, on_line)

        print("Interrupting", target, "at visit", visit, flush=True)
        scenario(interrupted)
    return len(raised)
