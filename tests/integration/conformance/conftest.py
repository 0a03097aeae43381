"""One suite for both drivers. With `ALIQUOT_TEST_DRIVER=real`, it uses the machine's GPU.

A process can load one driver only. So by default the one test here is in test_simulated.py, and it
runs all the others in a second pytest on a simulated node.
"""

import os

import pytest

from tests.integration.conformance.card import open_card

DRIVER = os.environ.get("ALIQUOT_TEST_DRIVER")
if DRIVER not in (None, "real", "simulated"):
    raise pytest.UsageError(f"ALIQUOT_TEST_DRIVER is {DRIVER!r}: give `real`, or leave it unset")


def pytest_ignore_collect(collection_path):
    if collection_path.name.startswith("test_") and (collection_path.name == "test_simulated.py") == bool(
        DRIVER
    ):
        return True
    return None


@pytest.fixture(scope="session")
def opened_card():
    with open_card() as card:
        yield card


@pytest.fixture
def card(opened_card):
    yield opened_card
    opened_card.cleanup.close()
    opened_card.cuda.call("cuCtxSetCurrent", opened_card.context)
    opened_card.cuda.synchronize()


@pytest.fixture
def cuda(card):
    return card.cuda
