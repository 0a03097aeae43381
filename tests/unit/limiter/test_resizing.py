"""A resize is over only when the tenant has taken up its new share."""

from dataclasses import replace

import pytest

from aliquot.core.allocations import Allocation
from aliquot.core.quantities import GIB
from aliquot.core.shares import Share
from aliquot.limiter import resizing
from aliquot.limiter.records import ProcessUsage, Usage
from aliquot.limiter.state import StateDirectory


@pytest.mark.parametrize(
    "wanted", [Share(GIB, swappable=GIB), Share(4 * GIB, swappable=GIB), Share(2 * GIB, swappable=4 * GIB)]
)
def test_it_waits_until_the_limiter_has_noticed(tmp_path, monkeypatch, wanted):
    state, present = StateDirectory(tmp_path / "state"), Share(2 * GIB, swappable=GIB)
    state.create_tenant(old := Allocation("t", "", {"GPU-a": present}))
    stale = [present] * 5

    def read_usage(_):
        return Usage(stale.pop() if stale else wanted, (ProcessUsage(1, 1, 0, 0),), 0, 0, 0, 0, None)

    monkeypatch.setattr(resizing, "read_usage", read_usage)
    monkeypatch.setattr(resizing, "_NOTICE_SECONDS", 60)
    resizing.apply(state, old, replace(old, shares={"GPU-a": wanted}))
    assert (stale, state.grant_of("t").shares) == ([], {"GPU-a": wanted})
