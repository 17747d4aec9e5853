"""Packs this checkout, with the packages that scripts/gpu-check needs, for an offline host."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = (
    "ray==2.61.*",
    "hypothesis",
    "lazy-loader",
    "nanobind<4",
    "psutil",
    "pytest-timeout",
    "setuptools",
    "tqdm",
)
# These make up most of Ray's size, and the checks use none of them.
LEFT_OUT_OF_RAY = (
    "cpp",
    "dashboard/client",
    "data",
    "jars",
    "llm",
    "rllib",
    "serve",
    "train",
    "tune",
)
RAYS_PROGRAMS = "_raylet.so", "core/src/ray/gcs/gcs_server", "core/src/ray/raylet/raylet"
# Python runs this at start. It puts the packed packages last, so that the host's own are used.
START = """import os, sys
sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "packages"))
"""


def pack(archive: Path, python: str, cuda: int, scratch: Path) -> None:
    checkout = scratch / "ray_asyncdag"
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, checkout / name)
    packages = checkout / "packed" / "packages"
    # Pip takes only the tags that it is given.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    target = [f"--python-version={python}", *(f"--platform={tag}_x86_64" for tag in tags)]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *target]
    wanted = *PACKAGES, f"cuda-bindings=={cuda}.*"
    subprocess.run([*install, "--only-binary=:all:", "--target", packages, *wanted], check=True)
    for name in LEFT_OUT_OF_RAY:
        shutil.rmtree(packages / "ray" / name, ignore_errors=True)
    for folder in packages.glob("numpy*"):
        shutil.rmtree(folder)
    ray = packages / "ray"
    binaries = [ray / name for name in RAYS_PROGRAMS]
    subprocess.run(["strip", "--strip-unneeded", *binaries], check=True)
    (start := checkout / "packed" / "start").mkdir()
    (start / "sitecustomize.py").write_text(START)
    # Ray's three programs have much the same code, which only a large window finds.
    compress = "xz -T1 --lzma2=preset=2,dict=128MiB"
    subprocess.run(
        ["tar", "-cf", archive, "-I", compress, "-C", scratch, checkout.name], check=True
    )
    print(
        f"Packed {archive.stat().st_size >> 20} MiB. On the host, run:\n"
        f"  tar -xf {archive.name} && ray_asyncdag/scripts/gpu-check RESULTS_DIR"
    )
