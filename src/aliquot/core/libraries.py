"""Where the package's build puts the C libraries."""

from pathlib import Path

_NATIVE = Path(__file__).resolve().parent.parent / "_native"

LIMITER = _NATIVE / "libaliquot.so"
SIMULATED_DRIVER = _NATIVE / "sim"
