"""Builds the C libraries. Needs no CUDA toolkit: the compiler and the headers are Python packages."""

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

NATIVE = Path(__file__).resolve().parent
PACKAGE_OUTPUT = NATIVE.parent / "src" / "aliquot" / "_native"
OLDEST_GLIBC = "2.17"
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Wstrict-prototypes", "-Werror"]
LANGUAGE = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-fvisibility=hidden"]


@dataclass(frozen=True)
class Library:
    output: str
    sources: tuple[str, ...]
    """Glob patterns below `native/`."""
    flags: tuple[str, ...] = ()
    program: bool = False


LIBRARIES: tuple[Library, ...] = (
    # The hook that tells a container's loader of the driver
    Library("aliquot-ldcache", ("ldcache/*.c",), program=True),
    # The simulated driver. With -Bsymbolic its inner calls never reach a preloaded library.
    Library("sim/libcuda.so.1", ("sim/node.c", "sim/cuda/*.c"), ("-Wl,-Bsymbolic",)),
    Library("sim/libnvidia-ml.so.1", ("sim/node.c", "sim/nvml/*.c"), ("-Wl,-Bsymbolic",)),
    Library("sim/libnvidia-ptxjitcompiler.so.1", ("sim/compiler.c",)),
    Library("sim/libnvidia-nvvm.so.4", ("sim/compiler.c",)),
    Library("sim/nvidia-smi", ("sim/smi/*.c",), program=True),
    Library("sim/nvidia-cuda-mps-control", ("sim/node.c", "sim/mps/control/*.c"), program=True),
    Library("sim/nvidia-cuda-mps-server", ("sim/node.c", "sim/mps/server.c"), program=True),
    # The limiter. Its own references to the hooks must not be bound to anyone else's functions.
    # Frame pointers would add to every call that it intercepts.
    Library("libaliquot.so", ("limiter/**/*.c",), ("-Wl,-Bsymbolic", "-fomit-frame-pointer")),
)


def header_flags() -> list[str]:
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    folders = [folder for root in roots or () if (folder := Path(root, "cu13", "include")).is_dir()]
    if not folders:
        sys.exit("The CUDA headers are missing: install the build requirements in pyproject.toml.")
    return [flag for folder in folders for flag in ("-isystem", str(folder))]


def compiler(machine: str = platform.machine(), sanitizer: str | None = None) -> list[str]:
    """The command that compiles our C, up to its inputs and outputs."""
    if sanitizer:
        # Zig ships no address sanitizer, so these builds use the system's compiler.
        command = [os.environ.get("CC", "cc"), f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g"]
    else:
        command = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.{OLDEST_GLIBC}"]
        # Without `defs`, a function that the oldest glibc lacks would link and then fail to load.
        command += ["-Wl,-z,defs", "-s"]
    return [*command, *LANGUAGE, *WARNINGS, *header_flags()]


def build_library(library: Library, folder: Path, command: list[str]) -> None:
    sources = sorted(path for pattern in library.sources for path in NATIVE.glob(pattern))
    output = folder / library.output
    component = NATIVE / sources[0].relative_to(NATIVE).parts[0]
    newest_input = max(path.stat().st_mtime for path in [Path(__file__), *component.rglob("*")])
    if output.exists() and output.stat().st_mtime > newest_input:
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    # A running process may have the old file mapped, so it is replaced and never rewritten.
    scratch = output.with_name(f".{os.getpid()}.{output.name}")
    shared = [] if library.program else ["-shared", "-fPIC", f"-Wl,-soname,{output.name}"]
    shared += [f"-I{component}", *library.flags]
    subprocess.run([*command, *shared, *sources, "-o", scratch, "-ldl", "-lpthread"], check=True)
    scratch.replace(output)


def build(folder: Path, machine: str = platform.machine(), sanitizer: str | None = None) -> None:
    command = compiler(machine, sanitizer)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda library: build_library(library, folder, command), LIBRARIES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=PACKAGE_OUTPUT)
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default=platform.machine())
    parser.add_argument("--sanitizer", choices=["address", "thread"])
    arguments = parser.parse_args()
    try:
        build(arguments.output, arguments.machine, arguments.sanitizer)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
