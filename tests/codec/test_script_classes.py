"""Classes and functions that travel by value behave as in plain Ray calls, and are not resent."""

import colorsys
import ctypes
import gc
import random
import textwrap

import numpy as np
import pandas as pd
import psutil
import pytest
import ray
from ray.dag import InputNode

from tests.helpers import chain, run

SCRIPT = """
import abc, dataclasses, enum, functools, logging, re, typing

SCALE, TABLE, MISSING, TRAIN = 0, {"deep": [0]}, object(), "train mode"

def helper(extra=[0]):
    return SCALE, helper.calls, list(extra)
helper.calls = 0

def counter():
    count = 0
    def bump():
        nonlocal count
        count += 1
        return count
    return bump

class Config:
    lr = 0

class Base:
    label = 0
    def describe(self):
        return self.label

class Colour(enum.Enum):
    RED = 1
    def shade(self):
        return SCALE

class Reads(Base):
    options = {"lr": [0]}
    nested = Config()
    def __call__(self):
        return (Config.lr, self.describe(), repr(self.options), repr(TABLE), helper(),
                vars(self.nested), Colour.RED.shade(), self.value)
    @property
    def value(self):
        return SCALE

class Collects:
    seen = []
    bump = staticmethod(counter())
    def __call__(self):
        self.seen.append(1)
        Config.lr += 100
        return len(self.seen), self.bump(), Config.lr

class Sets:
    def __call__(self):
        global SCALE
        SCALE += 1
        return SCALE, helper()

class Compares:
    def __init__(self, limit=MISSING, mode=TRAIN, act=helper):
        self.limit, self.mode, self.act = limit, mode, act
    def __call__(self):
        return self.limit is MISSING, self.mode is TRAIN, self.act is helper

class Mode:
    def __call__(self):
        return self == Mode.FAST
Mode.FAST = Mode()

class Writes:
    def __call__(self):
        TABLE["deep"].append(1)

def both(first, second):
    return lambda: (first(), second())

def setter():
    global SCALE
    SCALE = -1

@dataclasses.dataclass(frozen=True, slots=True)
class Span:
    start: int = 0
    name: str = "span"

@dataclasses.dataclass
class Request(abc.ABC):
    spans: list[Span] = dataclasses.field(default_factory=list)
    colour: typing.Optional[Colour] = None
    pattern: typing.ClassVar = re.compile("a")
    log = logging.getLogger("request")
    def __call__(self):
        return repr(self), SCALE
"""

JOBS = [
    "Reads()",
    "Collects()",
    "Sets()",
    "Compares()",
    "Compares(1, 'other', None)",
    "Compares(1, TRAIN, None)",
    "Mode.FAST",
    "Mode()",
    "helper",
    "Reads().__call__",
    "both(Writes(), Reads())",
    "both(setter, Reads())",
    "Request([Span(1)], Colour.RED)",
]
CHANGES = [
    "SCALE = {n}",
    "Config.lr = {n}",
    "Base.label = {n}",
    "Reads.options['lr'][0] = {n}",
    "Reads.options['key {n}'] = Reads.options.pop('lr'); Reads.options['lr'] = [0]",
    "Reads.nested.extra = {n}",
    "TABLE['deep'].append({n})",
    "helper.calls = {n}",
    "helper.__defaults__[0].append({n})",
    "Collects.bump()",
    "Base.describe = lambda self: -{n}",
    "Reads.value.fget.__code__ = (lambda self: {n}).__code__",
]


def script(text=SCRIPT):
    scope = {"__name__": "__main__"}
    exec(textwrap.dedent(text), scope)
    return scope


def call(job):
    return job()


@pytest.mark.parametrize("seed", range(12))
def test_any_history_of_changes_agrees_with_plain_calls(workers, compiled, seed):
    rng, scope = random.Random(seed), script()
    graph = compiled(chain((workers[0], call)))
    jobs = rng.sample(JOBS, rng.choice([1, 3, len(JOBS)]))
    for number in range(60):
        if rng.random() < 0.3:
            exec(rng.choice(CHANGES).format(n=number), scope)
        job = eval(source := rng.choice(jobs), scope)
        assert run(graph, job) == ray.get(workers[1].apply.remote(call, job)), source
        if rng.random() < 0.1:
            # A plain call resets the classes behind the graph's back.
            ray.get(workers[0].apply.remote(call, eval(rng.choice(JOBS), scope)))


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_to_a_class_that_has_long_been_cached_arrives(workers, compiled, change):
    scope = script()
    graph = compiled(chain(workers[2], (workers[0], lambda jobs: [job() for job in jobs])))
    for number in range(3):
        jobs = [scope["Reads"](), scope["Collects"]()]
        plain = ray.get(workers[1].apply.remote(lambda jobs: [job() for job in jobs], jobs))
        assert [run(graph, jobs) for _ in range(3)] == [plain] * 3
        exec(change.format(n=number + 1), scope)


def test_what_an_actor_does_to_a_class_comes_back_as_in_a_plain_call(workers, compiled):
    def mark(value):
        type(value).marks = [*getattr(type(value), "marks", []), 1]
        return value

    def history(send):
        config = script()["Config"]
        return [list(type(ray.get(send(config()))).marks) for _ in range(20)]

    plain = history(lambda value: workers[1].apply.remote(mark, value))
    assert history(compiled(chain((workers[0], mark))).execute) == plain


PYDANTIC = """
import pydantic, typing
class Inner(pydantic.BaseModel):
    size: int = pydantic.Field(3, gt=0)
    kind: typing.Literal["a", "b"] = "a"
class Outer(pydantic.BaseModel):
    text: str
    inner: list[Inner] | None = None
"""


@pytest.mark.parametrize(
    ("text", "source"),
    [
        (SCRIPT, "[Request([Span(1)], Colour.RED), Span()]"),
        (SCRIPT, "[Reads(), Config(), Mode()]"),
        (PYDANTIC, "[Outer(text='a', inner=[Inner()])]"),
    ],
    ids=["dataclasses", "plain", "pydantic"],
)
def test_an_unchanged_class_is_neither_pickled_nor_loaded_again(workers, compiled, text, source):
    def attributes(values):
        """Loading a class replaces its attributes."""
        return [{name: id(a) for name, a in vars(type(value)).items()} for value in values]

    def note(actor, values):
        actor.seen.append([dict(vars(type(value))) for value in values])
        return values, attributes(values)

    with InputNode() as inp:
        graph = compiled(workers[1].use.bind(note, workers[0].echo.bind(inp)))
    values = eval(source, script(text))
    _, on_actor = run(graph, values)
    kept, on_driver = [dict(vars(type(value))) for value in values], attributes(values)
    for _ in range(20):
        returned, now = run(graph, values)
        assert (now, attributes(returned)) == (on_actor, on_driver)
    assert [dict(vars(type(value))) for value in returned] == kept


def test_a_class_that_holds_a_ref_or_an_array_is_sent_with_its_message(worker, compiled):
    class Holder:
        ref, weights = ray.put(5), np.zeros(3)

    graph = compiled(chain((worker, lambda held: ray.get(held.ref) + held.weights.sum())))
    assert run(graph, Holder()) == 5
    Holder.weights += 1
    assert run(graph, Holder()) == 8


def test_a_name_that_the_reader_binds_again_is_looked_up_again(worker, compiled):
    def swap():
        colorsys.rgb_to_hls, colorsys.rgb_to_hsv = colorsys.rgb_to_hsv, colorsys.rgb_to_hls

    graph = compiled(chain((worker, lambda function: function.__name__)))
    for expected in ("rgb_to_hls", "rgb_to_hsv"):
        assert run(graph, colorsys.rgb_to_hls) == expected
        ray.get(worker.apply.remote(swap))


def megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_full_info().uss >> 20


@pytest.mark.slow  # Coverage is measured in the other tests, and its tracer keeps classes alive.
@pytest.mark.parametrize("kind", ["changing", "new", "array"])
def test_classes_do_not_pile_up(worker, compiled, kind):
    graph = compiled(chain((worker, lambda value: len(value.table))))
    fixed = type("Fixed", (), {})

    def send(number):
        cls = type("Fresh", (), {}) if kind == "new" else fixed
        cls.table = np.full(500_000, number, "u1") if kind == "array" else bytes([number]) * 500_000
        assert run(graph, cls()) == 500_000

    send(0)
    before = megabytes(), ray.get(worker.apply.remote(megabytes))
    for number in range(250):
        send(number)
    after = megabytes(), ray.get(worker.apply.remote(megabytes))
    assert max(np.subtract(after, before)) < 60


def test_a_class_that_uses_a_cython_function_travels(worker, compiled):
    class Holder:
        check = staticmethod(pd.api.types.is_scalar)

    assert run(compiled(chain((worker, lambda held: held.check(1)))), Holder()) is True
