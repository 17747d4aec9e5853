"""Finds each selector's value when the arguments are not simply one for each selector.

Ray's Compiled Graph refuses all such calls. They read as in a DAG that is not compiled, where
selectors pick from a single argument.
"""

from typing import Any, NoReturn

from ray.dag.input_node import DAGInputData

from ray_asyncdag import _native
from ray_asyncdag.compiler.plan import Key, Signature


def select(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Key, Any]:
    if len(args) == 1 and not kwargs and signature.keys:
        return _from_one(signature, _plain(args[0]))
    if problem := _problem(signature, args, kwargs):
        _refuse(problem)
    picked: dict[Key, Any] = {key: args[key] for key in signature.keys if isinstance(key, int)}
    picked.update((key, kwargs[key]) for key in signature.keywords)
    if ... in signature.keys:
        picked[...] = DAGInputData(*map(_plain, args), **{k: _plain(v) for k, v in kwargs.items()})
    return picked


def _plain(value: Any) -> Any:
    """A pool captures its waiting requests."""
    return value.decode() if isinstance(value, _native.Captured) else value


def _from_one(signature: Signature, value: Any) -> dict[Key, Any]:
    if signature.keys == {0}:
        if hasattr(type(value), "__getitem__"):
            _refuse(
                f"got one {type(value).__name__}, and inp[0] could mean all of it or its first "
                "item, because the graph has other selectors that nothing uses. Pass an argument "
                "for each selector, or remove the unused ones"
            )
        return {0: value}
    picked = {}
    for key in signature.keys:
        is_attribute = key in signature.attributes
        try:
            picked[key] = (
                value if key is ... else getattr(value, str(key)) if is_attribute else value[key]
            )
        except (AttributeError, LookupError, TypeError) as error:
            selector = f"inp.{key}" if is_attribute else f"inp[{key!r}]"
            _refuse(
                f"{_problem(signature, (value,), {}) or 'got one argument'}; and {selector} "
                f"cannot pick from that one {type(value).__name__}: {error!r}"
            )
    return picked


def _problem(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    fewest, most = signature.fewest_positional, signature.most_positional
    if len(args) < fewest or (len(args) > most and signature.is_rays):
        count = fewest if fewest == most else f"{fewest} to {most}"
        return f"must be called with {count} positional args, got {len(args)}"
    if missing := [name for name in signature.keywords if name not in kwargs]:
        return f"must be called with kwarg `{missing[0]}`"
    if kwargs and not signature.takes_other_keywords:
        name = next(iter(kwargs))
        return f"got kwarg `{name}`, but the graph binds `inp` whole; bind inp.{name} instead"
    return None


def _refuse(problem: str) -> NoReturn:
    raise ValueError(f"dag.execute() or dag.execute_async() {problem}.")
