import itertools

import pytest

from aliquot.sim.node import SimulatedNode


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
