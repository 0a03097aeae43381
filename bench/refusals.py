"""How long Aliquot takes over input that is past a limit, or built to be slow: `python -m bench.refusals`.

Each is a whole command, start-up included, with its address space capped at 1 GiB.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.readers.oversized import OVERSIZED

CAP = 1 << 30


def measure(case, folder):
    (path := folder / "input").write_bytes(case.content())
    process = subprocess.Popen(
        [sys.executable, "-m", "aliquot", *case.arguments(path)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        # NumPy reserves address space for each core.
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=cap,
    )
    refused = case.message.encode() in process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    return refused and os.waitstatus_to_exitcode(status) == 2, usage.ru_utime + usage.ru_stime


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


def main():
    with tempfile.TemporaryDirectory() as folder:
        results = {name: measure(case, Path(folder)) for name, case in OVERSIZED.items()}
    for name, (refused, seconds) in results.items():
        print(f"{name:44} {'refused' if refused else 'NOT REFUSED':12} {seconds:5.2f} s of CPU")
    return 0 if all(refused and seconds < 1 for refused, seconds in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
