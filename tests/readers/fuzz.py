"""Coverage-guided fuzzing: `python -m tests.readers.fuzz [--seconds N] [READER...]`.

The Python readers need `pip install atheris`, and the C ones, which go by the name `c`, need clang with
its runtime libraries. Corpora and findings are kept in build/fuzz.
"""

import argparse
import hashlib
import logging
import os
import random
import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build/fuzz"
LIMITS = ("-rss_limit_mb=1024", "-timeout=10", "-max_len=16000", "-print_final_stats=1")


def fuzz_in_this_process(name, arguments):
    import atheris

    with atheris.instrument_imports(include=["aliquot"]):
        from tests.readers import from_people, from_programs  # noqa: F401
    from tests.readers.mutation import mutate
    from tests.readers.registry import READERS

    def either_way(data, most, seed):
        return mutate(data, random.Random(seed))[:most] if seed % 3 else atheris.Mutate(data, most)

    logging.disable()
    atheris.Setup([name, *arguments], READERS[name].accepts, custom_mutator=either_way)
    atheris.Fuzz()


def prepare(name):
    """The fuzzer's command, and its first inputs."""
    from native import build
    from tests.readers import in_c
    from tests.readers.registry import READERS

    if name != "c":
        return [sys.executable, "-m", __spec__.name, "--child", name], READERS[name].samples
    sanitizers = ("-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", "-g", "-DFUZZING")
    # Or the coverage tables would keep the functions that no reader calls, with all that those need.
    sanitizers += ("-Wl,-z,start-stop-gc",)
    compiler = [os.environ.get("CC", "clang"), *build.LANGUAGE, *build.header_flags(), *sanitizers]
    subprocess.run([*compiler, *in_c.BUILD_ARGUMENTS, "-o", FOLDER / "readers"], check=True)
    samples = [in_c.addressed(reader, each) for reader, given in in_c.SAMPLES.items() for each in given]
    return [FOLDER / "readers"], samples


def fuzz(name, seconds):
    (corpus := FOLDER / name).mkdir(parents=True, exist_ok=True)
    command, samples = prepare(name)
    for sample in samples:
        (corpus / hashlib.sha1(sample).hexdigest()).write_bytes(sample)
    with (log := FOLDER / f"{name}.log").open("w") as file:
        options = [*LIMITS, f"-max_total_time={seconds}", f"-artifact_prefix={FOLDER / name}-"]
        status = subprocess.run([*command, *options, corpus], stdout=file, stderr=file).returncode
    runs = re.findall(rb"number_of_executed_units: (\d+)", log.read_bytes()) or [0]
    print(
        f"{name:24} {int(runs[-1]):10} inputs  {f'FAILED, see {log}' if status else 'no finding'}", flush=True
    )
    return status == 0


def main():
    if sys.argv[1:2] == ["--child"]:
        fuzz_in_this_process(sys.argv[2], sys.argv[3:])
    from tests.readers import from_people, from_programs  # noqa: F401
    from tests.readers.registry import READERS

    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Readers: c, {', '.join(READERS)}")
    parser.add_argument("--seconds", type=int, default=30, help="for each reader")
    parser.add_argument("readers", nargs="*", metavar="READER")
    arguments = parser.parse_args()
    if unknown := set(arguments.readers) - {"c", *READERS}:
        parser.error(f"there is no reader {min(unknown)}: --help lists them")
    passed = [fuzz(name, arguments.seconds) for name in arguments.readers or ["c", *READERS]]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
