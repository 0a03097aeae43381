import itertools
import signal

import pytest

from aliquot.sim.node import SimulatedNode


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
