"""Finds all that the pickle of one class depends on, and puts a guard on it.

It follows only objects whose whole state it can watch or that never change. If it meets any other,
the class is sent as Ray sends it, inside each message.
"""

import abc
import collections
import dataclasses
import dis
import enum
import functools
import itertools
import reprlib
import sys
import types
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag._native import Layout
from ray_asyncdag._ray import serialization
from ray_asyncdag.codec import classes

_MOST_WATCHED = 200_000
_HEAP_TYPE = 1 << 9
_DATACLASS_METHODS = {
    f"__{name}__" for name in ("init", "eq", "lt", "le", "gt", "ge", "setattr", "delattr")
}

# Pickle keeps the identity of none of these, or sends them by name.
_ATOMS = {
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, types.CodeType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
}
# The garbage collector sees all their state.
_WATCHABLE = {
    *(dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque),
    *(property, staticmethod, classmethod, functools.partial, types.CellType, types.MethodType),
    *(types.MappingProxyType, types.SimpleNamespace),
}
# Their objects only describe classes, and the garbage collector sees all their state.
_NOTE_PACKAGES = {"annotated_types", "dataclasses", "typing"}
_ALIASES = types.GenericAlias, types.UnionType
# The classes of these packages and modules whose instances never change, or are sent by name.
_FIXED = {
    "builtins": {"range"},
    "collections": {"_tuplegetter"},
    "_collections": {"_tuplegetter"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "logging": {"Logger", "RootLogger"},
    "numpy": {"ufunc", "_ArrayFunctionDispatcher"},
    "pathlib": {"PosixPath", "PurePosixPath"},
    "pydantic": {"_PydanticWeakRef"},
    "pydantic_core": {"PydanticUndefinedType"},
    "re": {"Pattern"},
    "torch": {"device", "dtype"},
    "typing": {"_SpecialForm", "_TypedCacheSpecialForm", "_SpecialGenericAlias", "TypeVar"},
    "uuid": {"UUID"},
}
# These never change either, but their pickles hold other objects.
_FIXED_HOLDERS = {"pydantic_core": {"SchemaSerializer", "SchemaValidator"}}


class _UnwatchableError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class CodeSummary:
    """What a function's code does, nested functions included."""

    reads: frozenset[str]
    sets_globals: bool
    sets_closure: bool
    compares_identity: bool


@functools.lru_cache(maxsize=1024)
def summarize(code: types.CodeType) -> CodeSummary:
    inner = [summarize(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    steps = list(dis.get_instructions(code))
    reads = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    sets = any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in steps)
    rebinds = any(
        step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        for step in steps
    )
    compares = any(
        step.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for before, step in itertools.pairwise(steps)
    )
    return CodeSummary(
        frozenset(reads).union(*(each.reads for each in inner)),
        sets or bool(reads & {"globals", "exec"}) or any(each.sets_globals for each in inner),
        rebinds or any(each.sets_closure for each in inner),
        compares or any(each.compares_identity for each in inner),
    )


def reach_of(value: Any) -> "Reach | None":
    try:
        return Reach(value)
    except Exception:
        # A user's object may also raise as it is looked at, and yet be fine for pickle.
        return None


class Reach:
    """csrc/codec/definitions.cpp takes its public attributes."""

    def __init__(self, root: Any) -> None:
        self.guard = _native.Guard()
        self.is_by_value = isinstance(root, type) and _is_by_value(root)
        # The other classes that travel by value, each with a definition of its own.
        self.classes: list[type] = []
        # Objects that must not arrive as two. Only the constants may be in several classes.
        self.mutables: list[object] = []
        self.constants: list[object] = []
        self._texts: list[object] = []
        self._cells: list[object] = []
        self._compares_identity = self._sets_closures = False
        self._seen = {id(root): root}
        self._pending: list[Any] = []
        self._bookkeeping: list[Any] = []

        self.guard.watch(serialization.MODULES_BY_VALUE)
        if not self.is_by_value:
            self._watch_name(root)
            return
        self._watch_class(root)
        self._walk()
        if self._compares_identity:
            self.constants += self._texts
        (self.mutables if self._sets_closures else self.constants).extend(self._cells)
        # Libraries share their notes between classes, and nothing depends on that.
        self._pending, mutables, constants = self._bookkeeping, self.mutables, self.constants
        self.mutables, self.constants = [], []
        self._walk()
        self.mutables, self.constants = mutables, constants

    def _watch_name(self, root: Any) -> None:
        module = sys.modules.get(getattr(root, "__module__", None) or "")
        name = getattr(root, "__qualname__", None) or getattr(root, "__name__", None)
        if module is not None and isinstance(name, str):
            self.guard.look_up(vars(module), name.partition(".")[0])

    def _watch_class(self, root: type) -> None:
        # This leaves a note on the class, which must not look like a change later.
        classes.describe(root)
        metaclass, _, _, bases, *items = self.guard.watch(root)
        self._pending += [metaclass, *bases]
        for name, value in zip(items[::2], items[1::2], strict=True):
            if name == "_abc_impl":
                self.guard.watch(value)
                # The subclasses in it are held weakly, and are sent with the class.
                if abc._get_dump(root)[0]:  # type: ignore[attr-defined]  # noqa: SLF001
                    raise _UnwatchableError
            elif name == "__annotate_func__":
                # The pickle leaves it out.
                continue
            elif name.startswith("__") and name.endswith("__") and not callable(value):
                self._bookkeeping.append(value)
            else:
                self._pending.append(value)

    def _walk(self) -> None:
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
            if len(self.guard) + len(self._seen) > _MOST_WATCHED:
                raise _UnwatchableError

    def _visit(self, value: Any) -> None:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if kind in (str, bytes):
            # Python has only one of each shorter text.
            if len(value) > 1:
                self._texts.append(value)
        elif isinstance(value, type):
            if _is_by_value(value):
                self.classes.append(value)
        elif kind in (tuple, frozenset):
            if value:
                self._texts.append(value)
            self._pending += value
        elif kind is types.FunctionType:
            if not serialization.is_importable(value):
                self._watch_function(value)
        elif kind is types.BuiltinFunctionType:
            self._pending.append(value.__self__)
        elif isinstance(value, types.ModuleType):
            if not serialization.is_importable(value):
                raise _UnwatchableError
        elif isinstance(value, enum.Enum):
            self._pending += [kind, value._value_]
        elif kind.__name__ in _FIXED.get(package, ()) or _native.is_plain_scalar(value):
            self._texts.append(value)
        elif kind.__name__ in _FIXED_HOLDERS.get(package, ()):
            self._pending.append(value.__reduce__())
        else:
            self._watch_object(value, is_a_note=package in _NOTE_PACKAGES or kind in _ALIASES)

    def _watch_function(self, function: Any) -> None:
        summary = summarize(function.__code__)
        # Ray gives all the functions of one message the same fresh globals.
        if summary.sets_globals:
            raise _UnwatchableError
        self.constants.append(function)
        # Asking for these two makes them, which must not look like a change later.
        notes = [function.__annotations__]
        if not function.__dict__:
            notes.append(function.__dict__)
        unsent = (
            function.__globals__,
            function.__builtins__,
            getattr(function, "__annotate__", None),
        )
        left_out = {*map(id, unsent), *map(id, notes)}
        self._bookkeeping += notes
        parts = [part for part in self.guard.watch(function) if id(part) not in left_out]
        parts += [self.guard.look_up(function.__globals__, name) for name in summary.reads]
        if _is_made_by_dataclass(function.__code__):
            self._bookkeeping += parts
            return
        self._pending += parts
        self._compares_identity |= summary.compares_identity
        self._sets_closures |= summary.sets_closure

    def _watch_object(self, value: Any, is_a_note: bool) -> None:
        kind = type(value)
        if kind not in _WATCHABLE:
            reducers = [self.guard.look_up(table, kind) for table in serialization.CUSTOM_REDUCERS]
            is_plain = classes.describe(kind)[0] in (Layout.INSTANCE, Layout.NAMED_TUPLE)
            if not is_a_note and (any(reducers) or not is_plain):
                raise _UnwatchableError
        # Python makes an object's dict when it is first asked for, and pickle asks.
        attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
        parts = [attributes, *self.guard.watch(value)]
        if is_a_note:
            self._bookkeeping += parts
        else:
            (self._cells if kind is types.CellType else self.mutables).append(value)
            self._pending += parts


def _is_made_by_dataclass(code: types.CodeType) -> bool:
    is_generated = code.co_filename == "<string>" and code.co_name in _DATACLASS_METHODS
    return is_generated or code.co_filename in (dataclasses.__file__, reprlib.__file__)


def _is_by_value(cls: type) -> bool:
    return bool(cls.__flags__ & _HEAP_TYPE) and not serialization.is_importable(cls)
