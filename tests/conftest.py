import gc
import itertools
import os
import signal
import sys

import pytest

from aliquot.sim.node import SimulatedNode

# Otherwise, where Python has been told to keep no bytecode, each worker rewrites all assertions anew.
sys.dont_write_bytecode = False


def pytest_configure():
    """A shell's `&` and nohup ignore these, and so would the programs to which tests send them."""
    defaults = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGQUIT: signal.SIG_DFL,
        signal.SIGHUP: signal.SIG_DFL,
    }
    for number, handler in defaults.items():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is collected lasts for the session, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _without_waiting_for_the_disk():
    """No test cuts the power. The programs that tests start still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture
def simulated_node(tmp_path):
    """Makes simulated nodes: `simulated_node("2xT4")`.

    A process can load one driver only, so use a node from other processes: `node.run(command)`,
    or `env=node.environment()`.
    """
    numbers = itertools.count(1)

    def create(gpus="1xT4", **options):
        return SimulatedNode.create(tmp_path / f"node-{next(numbers)}", gpus, **options)

    return create
