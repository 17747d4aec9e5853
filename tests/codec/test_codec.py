"""Every value arrives as Ray would deliver it. Each one crosses to an actor and back."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import gc
import math
import os
import pathlib
import pickle
import re
import threading
import types
import typing
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

import ray_asyncdag
from tests.helpers import chain, run


@pytest.fixture(scope="module")
def echo(shared_workers):
    with ray_asyncdag.compile(chain(*shared_workers[:2])) as graph:
        yield lambda value: run(graph, value)


@dataclasses.dataclass
class Plain:
    first: object
    second: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    first: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object


class Point(typing.NamedTuple):
    x: object
    y: object


class Colour(enum.Enum):
    RED = 1
    name = 2


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Text(str):
    pass


class Row(list):
    pass


class DropsItsLock:
    def __init__(self):
        self.lock = threading.Lock()

    def __getstate__(self):
        return {"lock": "dropped"}


class Custom:
    def __init__(self, origin):
        self.origin = origin


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


# What else is in a message decides how it is written.
COMPANIONS = {"plain": None, "reduced": decimal.Decimal(1), "pickled": nested(200)}


def same(left, right):
    if type(left) is not type(right):
        return False
    if isinstance(left, np.ndarray | np.generic):
        forms = (
            (left.dtype, left.shape, left.tobytes()),
            (right.dtype, right.shape, right.tobytes()),
        )
        return forms[0] == forms[1]
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, dict):
        return same(list(left.items()), list(right.items()))
    if dataclasses.is_dataclass(type(left)):
        return all(
            same(getattr(left, f.name), getattr(right, f.name)) for f in dataclasses.fields(left)
        )
    return left == right or repr(left) == repr(right) == "nan"


plain_dtypes = st.sampled_from(["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"])
arrays = np_st.arrays(plain_dtypes, np_st.array_shapes(min_dims=0, min_side=0, max_side=12))
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**63) - 1, -(2**63) + 1),
    st.floats(),
    st.text(st.characters()),
    st.binary(),
    st.sets(st.integers()),
    st.sampled_from([*Colour, Access.READ | Access.WRITE, Text("text"), int, Plain]),
    st.dates(),
    st.uuids(),
    st.fractions(),
    st.binary().map(bytearray),
    st.frozensets(st.integers()),
    plain_dtypes.flatmap(lambda dtype: np_st.from_dtype(np.dtype(dtype))),
    arrays,
    arrays.map(np.transpose),
    arrays.filter(lambda array: array.ndim).map(lambda array: array[::-2]),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(st.text() | st.integers(), inner),
        *(st.builds(kind, inner) for kind in (Plain, Slotted, Frozen)),
        st.builds(Point, inner, inner),
        st.lists(inner).map(Row),
        st.dictionaries(st.text(), inner).map(collections.OrderedDict),
    ),
    max_leaves=8,
)


@settings(max_examples=400)
@given(values)
def test_any_value_comes_back_the_same(echo, value):
    assert same(echo(value), value)


@pytest.mark.parametrize("size", [0, 254, 255, 256, *range(480, 492), 16383, 16384, 1 << 21])
def test_sizes_around_every_threshold(echo, size):
    data = bytes(range(251)) * (size // 251 + 1)
    for value in (data[:size], "a" * size, "é" * size, "€" * size, "😀\ud800" * size):
        assert echo(value) == value
    assert echo(np.frombuffer(data[:size], "u1")).tobytes() == data[:size]
    assert echo(list(data[:size])) == list(data[:size])


@pytest.mark.parametrize(
    "value",
    [
        bytearray(b"abc" * 9000),
        frozenset({1, 2}),
        2**200,
        -(2**70_000),
        Ellipsis,
        len,
        np.add,
        os.path.join,
        math,
        re.compile("a+"),
        pathlib.Path("a/b"),
        torch.Size([1, 2]),
        types.SimpleNamespace(a=[1]),
        collections.defaultdict(list, a=[1]),
        zoneinfo.ZoneInfo("UTC"),
        1 + 2j,
        range(3),
        decimal.Decimal("1.10"),
        fractions.Fraction(1, 3),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("abb"),
        collections.deque([1], maxlen=2),
        np.array(["a", "bc"] * 900),
        np.arange(900).astype("datetime64[s]"),
        np.arange(900, dtype=">i4"),
        np.ones(900, dtype=[("x", "i4"), ("y", "f8")]),
        np.str_("text"),
        np.timedelta64(3, "ms"),
        np.broadcast_to(np.arange(3), (900, 3)),
    ],
    ids=lambda value: str(getattr(value, "dtype", type(value).__name__)),
)
def test_values_that_have_a_reducer(echo, value):
    assert same(echo(value), value)


def test_array_subclasses_and_objects_keep_their_kind(echo):
    masked = echo(np.ma.array([1, 2], mask=[0, 1]))
    assert masked.tolist() == [1, None]
    assert echo(np.array([{"a": 1}, None])).tolist() == [{"a": 1}, None]


def test_pandas_and_arrow_tables(echo):
    frame = pd.DataFrame({"number": np.arange(5000.0), "word": ["a", "bb"] * 2500})
    assert echo(frame).equals(frame)
    table = pa.Table.from_pandas(frame).slice(10, 4000)
    assert echo(table).equals(table)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([None, "a", "bc"] * 20),
        pa.array([[1], None, [2, 3]] * 20),
        pa.array([{"x": 1.0, "y": [b"z"]}] * 60),
        pa.chunked_array([pa.array([word] * 30).dictionary_encode() for word in "ab"]),
        pa.array([bytes(16)] * 60, pa.uuid()),
        pa.nulls(60),
        pa.array([bytes(100_000)] * 60),
    ],
    ids=lambda column: str(column.type)[:12],
)
def test_arrow_columns_of_every_kind(echo, column):
    table = pa.table({"column": column, "number": range(60)}, metadata={"key": "value"})
    for part in (table, table.slice(7, 40), table.slice(0, 0), table.select([])):
        assert echo(part).equals(part, check_metadata=True)


@pytest.mark.parametrize("companion", COMPANIONS.values(), ids=COMPANIONS)
def test_shared_and_cyclic_objects_keep_their_identity(echo, companion):
    shared, array, node = [1], np.arange(1000), Plain(None)
    node.first = node
    one, other, first_array, second_array, node, _ = echo(
        [shared, shared, array, array, node, companion]
    )
    assert one is other
    assert first_array is second_array
    assert node.first is node


def test_a_tuple_that_contains_itself_and_deep_nesting(echo):
    looped = ([],)
    looped[0].append(looped)
    result = echo(looped)
    assert result[0][0] is result
    assert echo(nested(200)) == nested(200)


class Borrows:
    def __init__(self, owner):
        self.owner = owner

    def __getstate__(self):
        return {"item": self.owner[0]}


def test_an_object_that_a_reducer_reaches_by_a_new_way_stays_shared(worker, compiled):
    owner = [["held only here"]]
    owner.append(Borrows(owner))
    assert run(compiled(chain((worker, lambda owner: owner[0] is owner[1].item))), owner)


class Restored:
    """Takes any recipe, and logs how it is applied."""

    def __init__(self, *arguments):
        self.log = [arguments]

    def __reduce__(self):
        return Restored, (1, [2]), {"a": self}, iter([3, 4]), iter([(5, 6)]), self.setter

    def extend(self, items):
        self.log.append(list(items))

    def __setitem__(self, key, value):
        self.log.append((key, value))

    def __setstate__(self, state):
        self.log.append(("own", state["a"] is self))


def set_from_outside(target, state):
    target.log.append(("outside", state["a"] is target))


@pytest.mark.parametrize("setter", [None, set_from_outside])
def test_every_part_of_a_recipe_is_applied_as_pickle_does(worker, compiled, setter):
    value = Restored()
    value.setter = setter
    log = run(compiled(chain((worker, lambda arrived: arrived.log))), value)
    assert log == pickle.loads(pickle.dumps(value)).log


class HalfSlotted:
    __slots__ = ("__dict__", "slot")

    def __new__(cls, *, size):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"size": 1}


def test_state_in_slots_and_attributes_and_cycles_through_reducers(echo):
    value = HalfSlotted(size=1)
    value.slot, value.queue = [1], collections.deque([value])
    value.frozen = frozenset([value])
    result = echo(value)
    assert (result.slot, result.queue[0], result.frozen) == ([1], result, {result})
    inner = Custom(None)
    inner.origin = frozenset([inner])
    result = echo(inner.origin)
    assert next(iter(result)).origin == result


def test_functions_that_share_globals_or_call_themselves_still_do(worker, compiled):
    scope = {"__name__": "__main__"}
    exec("def put(x):\n global n; n = x\ndef get(k): return get(k - 1) if k else n", scope)
    graph = compiled(chain((worker, lambda pair: pair[0](7) or pair[1](3))))
    assert run(graph, (scope["put"], scope["get"])) == 7


class Broken:
    def __init__(self, recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe()


@pytest.mark.parametrize(
    "recipe", [lambda: 1, lambda: (1, ()), lambda: (int, 1), lambda: "gone", lambda: len(1)]
)
def test_a_broken_reducer_is_refused_and_the_graph_goes_on(echo, recipe):
    with pytest.raises(TypeError, match="Could not serialize"):
        echo([Broken(recipe)])
    assert echo(1) == 1


@pytest.mark.parametrize("is_enabled", [True, False])
def test_decoding_leaves_the_garbage_collector_as_it_was(echo, is_enabled):
    class Probe:
        def __reduce__(self):
            return gc.isenabled, ()

    graph_input = [[[]] * 2000, {Frozen(1): 2}]
    gc.enable() if is_enabled else gc.disable()
    try:
        assert echo(graph_input) == graph_input
        assert gc.isenabled() == is_enabled
        assert echo([[0] * 2000, Probe()])[1] is True
    finally:
        gc.enable()


def test_pickle_hooks_are_honoured(echo):
    assert echo(DropsItsLock()).lock == "dropped"


def test_a_serializer_registered_later_is_used(worker, compiled):
    graph = compiled(chain((worker, lambda values: values[0].origin)))
    assert run(graph, [Custom("as is")]) == "as is"
    ray.util.register_serializer(Custom, serializer=lambda _: "serializer", deserializer=Custom)
    try:
        assert run(graph, [Custom("as is")]) == "serializer"
    finally:
        ray.util.deregister_serializer(Custom)


def test_closures_travel_with_their_current_state(worker, compiled):
    graph = compiled(chain((worker, lambda function: function())))
    state = []
    for expected in (1, 2):
        state.append(None)
        assert run(graph, lambda: len(state)) == expected


def test_a_local_class_with_slots_comes_back(echo):
    class Local:
        __slots__ = ("given", "unset")

    value = Local()
    value.given = [1]
    result = echo(value)
    assert (type(result), result.given, hasattr(result, "unset")) == (Local, [1], False)


def test_a_class_from_a_refused_submit_is_still_sent_later(worker, compiled):
    class Local:
        pass

    graph = compiled(chain(worker))
    with pytest.raises(TypeError, match="serialize"):
        graph.execute([Local(), threading.Lock()])
    assert type(run(graph, Local())) is Local


def test_endless_new_classes_keep_working(echo):
    for number in range(1100):
        assert echo(type("Fresh", (), {"number": number})()).number == number


def test_a_buffer_with_its_own_pickling_arrives_read_only(echo):
    assert bytes(view := echo(pickle.PickleBuffer(bytearray(5000)))) == bytes(5000)
    assert memoryview(view).readonly


def test_an_object_and_its_dict_share_their_values(echo):
    for order in (1, -1):
        value = Plain(list("held only here"))
        instance, attributes = echo((value, vars(value))[::order])[::order]
        assert instance.first is attributes["first"]


def test_arrow_dictionaries_of_dictionaries_arrive_as_in_a_plain_call(worker, echo):
    inner = pa.array(["a", "b"]).dictionary_encode()
    nested = pa.DictionaryArray.from_arrays(pa.array([0, 1, 0]), inner)
    for column in (nested, pa.ListArray.from_arrays([0, 1, 3], nested)):
        table = pa.table({"column": column})
        assert echo(table).to_pylist() == table.to_pylist()


@pytest.mark.parametrize("rows", [1, 3, 129, 5001, 100_001])
def test_arrays_and_arrow_columns_arrive_aligned(workers, compiled, rows):
    def offsets(value):
        _, array, table = value
        return array.ctypes.data % 64, table["price"].chunk(0).buffers()[1].address % 64

    def cut(value):
        return value[0], value[1][1:], value[2]

    graph = compiled(chain((workers[0], cut), (workers[1], offsets)))
    prices = pa.array([decimal.Decimal("1.5")] * rows, pa.decimal128(9, 2))
    table = pa.table({"id": np.arange(rows), "price": prices})
    for padding in range(1, 10):
        assert run(graph, ("x" * padding, np.ones(rows + 1), table)) == (0, 0)


EDGES_OF_NUMBERS = [
    sign * 2**bits + step for sign in (1, -1) for bits in (0, 18, 30, 31, 63) for step in (-1, 0, 1)
]


@given(
    length=st.sampled_from([127, 128, 129, 1000]),
    changes=st.dictionaries(
        st.integers(0, 126), st.sampled_from([*EDGES_OF_NUMBERS, True, 1.0, None]), max_size=3
    ),
)
def test_long_lists_of_numbers_keep_each_value_and_type(echo, length, changes):
    sent = [changes.get(length - 1 - index, index * 257) for index in range(length)]
    sent[0] = changes.get(0, 0)
    assert repr(echo([sent, "after"])) == repr([sent, "after"])
