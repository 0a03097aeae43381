"""NVIDIA's own sample files. They are not ours to keep, so whoever runs the tests may supply them."""

import os
from pathlib import Path

FOLDER = os.environ.get("ALIQUOT_TEST_UPSTREAM")


def text_of(name):
    found = list(Path(FOLDER).rglob(name))
    assert len(found) == 1, f"ALIQUOT_TEST_UPSTREAM must hold one file called {name}, but has {found}"
    return found[0].read_text()
