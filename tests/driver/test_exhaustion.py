"""Each descriptor and mapping fails in turn, and so do the calls that sandboxes lack.

The driver is an actor too, so that both ends can start with tests/native/failing_calls.cpp.
"""

import contextlib
import ctypes
import errno
import gc
import os
import resource
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

import ray_asyncdag
from ray_asyncdag import GraphMemoryError
from tests.helpers import HANG_SECONDS, ROOT, Worker, chain, eventually, run, shared_bytes

pytestmark = pytest.mark.slow

MIB = 1 << 20


@pytest.fixture(scope="module")
def ends(cluster, tmp_path_factory):
    library = tmp_path_factory.mktemp("failing") / "failing_calls.so"
    source = ROOT / "tests" / "native" / "failing_calls.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", "-w", "-o", library, source], check=True)
    environment = {"env_vars": {"LD_PRELOAD": str(library)}}
    ends = {side: Worker.options(runtime_env=environment).remote() for side in ("driver", "actor")}
    on(ends["driver"], compile_and_run, ends["actor"], lambda: None)
    for end in ends.values():
        # What a failure has opened must not wait for a collection, which may be far off.
        on(end, gc.disable)
    yield ends
    for end in ends.values():
        ray.kill(end)


def on(end, function, *args):
    return ray.get(end.apply.remote(function, *args), timeout=HANG_SECONDS - 5)


def variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name)


def set_variables(values):
    for name, value in values.items():
        variable(name).value = value


def descriptors():
    """Leaves out sockets and named files, since Ray opens more of those as it goes."""
    names = []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(entry))
    return Counter(name for name in names if name.startswith(("/memfd:", "anon_inode:")))


def values(graph):
    lent = graph.empty(MIB, np.uint8)
    lent[:] = 3
    local = type("Local", (), {"__eq__": lambda one, other: True})
    yield from (lent, np.arange(20_000), torch.ones(2 * MIB))
    yield [local(), *[1.5] * MIB]
    yield local()


def compile_and_run(actor, relieve):
    """Whatever fails must say why, and everything must work again once `relieve` has run."""
    graph, errors = None, []

    def is_right(value):
        result = run(graph, value)
        return bool(np.asarray(result == value).all())

    try:
        graph = ray_asyncdag.compile(chain(actor))
    except OSError as error:
        errors.append(str(error))
    sent = list(values(graph)) if graph else []
    for value in sent:
        try:
            assert is_right(value)
        except OSError as error:
            errors.append(str(error))
    try:
        with ray_asyncdag.ReplicaPool([graph]) if graph else contextlib.nullcontext() as pool:
            assert not pool or list(pool.map(range(5))) == list(range(5))
    except OSError as error:
        assert error.errno == errno.EMFILE
    relieve()
    graph = graph or ray_asyncdag.compile(chain(actor))
    with graph:
        assert all(map(is_right, sent or values(graph)))
    assert all("ulimit" in error for error in errors), errors
    return len(errors)


@pytest.mark.parametrize("lasts", [0, 10**6], ids=["once", "from then on"])
@pytest.mark.parametrize("side", ["driver", "actor"])
@pytest.mark.parametrize("code", [errno.ENOMEM, errno.EMFILE], ids=["mapping", "descriptor"])
def test_each_call_fails_in_turn(ends, code, side, lasts):
    def there(function, *args):
        return function(*args) if side == "driver" else on(ends[side], function, *args)

    def attempt(number):
        failing = {"first_failing": number, "last_failing": number + lasts, "failing_errno": code}
        there(set_variables, {"calls": 0, **failing})
        errors = compile_and_run(ends["actor"], lambda: there(set_variables, {"failing_errno": 0}))
        return errors, there(lambda: variable("calls").value)

    def nothing_is_left_open():
        return all(on(end, descriptors) <= before[name] for name, end in ends.items())

    errors, before = 0, {name: on(end, descriptors) for name, end in ends.items()}
    for number in range(100):
        print("Failing call", number)
        raised, calls = on(ends["driver"], attempt, number)
        errors += raised
        eventually(nothing_is_left_open)
        if calls <= number:
            break
    assert 5 < number < 99
    assert errors


def test_a_limit_on_file_size_is_named(ends):
    def attempt():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, before[1]))
        with pytest.raises(OSError, match="ulimit -f unlimited"):
            ray_asyncdag.compile(chain(ends["actor"]))
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

    on(ends["driver"], attempt)


def test_a_sandbox_that_cannot_punch_holes_stays_within_the_limit(ends):
    def attempt():
        eventually(lambda: shared_bytes() == 0)
        with ray_asyncdag.compile(chain(ends["actor"]), max_memory=32 * MIB) as graph:
            for size in (1, 2, 4, 8, 16, 0.5, 0.25, 0.4, 0.2, 16, 3):
                assert run(graph, np.ones(int(size * MIB), "u1")).all()
            with pytest.raises(GraphMemoryError, match="sandbox cannot give their pages back"):
                run(graph, np.ones(24 * MIB, "u1"))
            return shared_bytes()

    for end in ends.values():
        on(end, set_variables, {"is_sandbox": 1})
    try:
        assert on(ends["driver"], attempt) <= 33 * MIB
    finally:
        for end in ends.values():
            on(end, set_variables, {"is_sandbox": 0})
