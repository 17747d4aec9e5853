"""The per-thread state that an actor's methods expect, whichever thread runs them."""

import contextvars
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

# For each setting, its value and the function that sets it.
Settings = dict[Hashable, tuple[Any, Callable[[Any], object]]]


def capture() -> Settings:
    settings: Settings = {
        variable: (value, variable.set) for variable, value in contextvars.copy_context().items()
    }
    # Torch's default dtype belongs to the process, so it needs no help.
    if "torch" in sys.modules:
        # This waits if another thread is only half way through importing it.
        import torch

        settings["inference mode"] = torch.is_inference_mode_enabled(), _set_inference_mode
        settings["grad mode"] = torch.is_grad_enabled(), torch.set_grad_enabled
        settings["default device"] = str(torch.get_default_device()), _set_default_device
        for kind in ("cpu", "cuda"):
            autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
            settings["autocast", kind] = autocast, functools.partial(_set_autocast, kind)
        if torch.cuda.is_initialized():
            settings["cuda device"] = torch.cuda.current_device(), torch.cuda.set_device
            settings["cuda stream"] = torch.cuda.current_stream(), torch.cuda.set_stream
    return settings


def changes(old: Settings, new: Settings) -> Settings:
    def is_same(key: Hashable) -> bool:
        # A context variable may hold anything, even something that cannot be compared.
        if isinstance(key, contextvars.ContextVar):
            return old[key][0] is new[key][0]
        return bool(old[key][0] == new[key][0])

    return {key: setting for key, setting in new.items() if key not in old or not is_same(key)}


def apply(settings: Settings) -> None:
    for value, set_value in settings.values():
        set_value(value)


_inference_modes: list[object] = []


def _set_inference_mode(is_enabled: bool) -> None:
    import torch

    if is_enabled != torch.is_inference_mode_enabled():
        mode = torch.inference_mode(is_enabled)
        mode.__enter__()
        # Collecting it would undo it, on whichever thread that happened.
        _inference_modes.append(mode)


def _set_default_device(device: str) -> None:
    import torch

    # Any default device, even the CPU, slows down every torch call.
    torch.set_default_device(None if device == "cpu" else device)


def _set_autocast(kind: str, autocast: tuple[bool, Any]) -> None:
    import torch

    torch.set_autocast_enabled(kind, autocast[0])
    torch.set_autocast_dtype(kind, autocast[1])
