"""Where the package's build puts the C libraries."""

from pathlib import Path

_NATIVE = Path(__file__).resolve().parent.parent / "_native"

LIMITER = _NATIVE / "libaliquot.so"
LOADER_CACHE_HOOK = _NATIVE / "aliquot-ldcache"
SIMULATED_DRIVER = _NATIVE / "sim"
