"""A vLLM plugin that runs the `ray` backend's calls on ray_asyncdag. See docs/vllm.md.

vLLM imports every installed plugin, so this is a package apart and imports nothing until asked.
"""

import importlib.metadata
import os

VARIABLE = "RAY_ASYNCDAG_VLLM"
# The executor builds on parts of vLLM that change between its releases.
TESTED_VERSION = "0.36.0"


def register() -> None:
    if os.environ.get(VARIABLE, "0").lower() not in ("1", "true"):
        return
    version = importlib.metadata.version("vllm")
    if version.partition("+")[0] != TESTED_VERSION:
        raise RuntimeError(
            f"{VARIABLE} is set, but ray_asyncdag has been tested only with vLLM {TESTED_VERSION}, "
            f"and this is {version}. Install that version, or unset the variable."
        )
    from ray_asyncdag_vllm import executor

    executor.take_over_ray_backend()
