"""What `top` and `ps` show of a tenant whose memory can move to the host."""

import pytest

from aliquot.core.allocations import Allocation
from aliquot.core.quantities import GIB, MIB
from aliquot.core.shares import Share
from aliquot.limiter.members import Census
from aliquot.limiter.records import Swapping, Usage
from aliquot.limiter.state import StateDirectory, Tenant
from aliquot.monitor.lister import describe_tenant
from aliquot.monitor.listing import Listing
from aliquot.monitor.snapshot import GPUUse, Limits, Snapshot, SwapUse, TenantUse
from aliquot.monitor.tables import listing_lines
from aliquot.monitor.view import draw
from tests.unit.limiter.lab import GPUS

GPU = GPUS[0]
STUCK = "it cannot give memory back: it is stopped, or its work does not end"


@pytest.mark.parametrize(
    ("swap", "rows"),
    [
        (None, []),
        (SwapUse(GIB), ["1.0 GiB booked, 0 MiB on the host, waited 0.0 s for 0 swaps"]),
        (
            SwapUse(512 * MIB, 3 * GIB, 1.26, 1, waiting=True),
            ["512 MiB booked, 3.0 GiB on the host, waited 1.3 s for 1 swap, and waits now"],
        ),
        (
            SwapUse(GIB, 0, 4, 2, stuck=True),
            ["1.0 GiB booked, 0 MiB on the host, waited 4.0 s for 2 swaps", STUCK],
        ),
    ],
)
def test_top(swap, rows):
    tenant = TenantUse(
        tenant="t", name="server", share=Limits(4 * GIB), limited=True, pids=[], memory=GIB, swap=swap
    )
    page = draw(Snapshot(node="n", gpus=[GPUUse(gpu=GPU, tenants=[tenant])])).plain
    own, *below = page[page.index("server") :].splitlines()
    assert "1.0 / 4.0 GiB" in own
    assert [row.strip() for row in below] == rows


@pytest.mark.parametrize(
    ("swappable", "on_host", "cells"),
    [
        (0, 0, " 1Gi    512Mi   0s"),
        (3 * GIB, 0, " 1Gi up to 4Gi  512Mi   0s"),
        (3 * GIB, 2 * GIB, " 1Gi up to 4Gi  512Mi +2Gi on host  0s"),
    ],
)
def test_ps(tmp_path, swappable, on_host, cells):
    share = Share(GIB, swappable=swappable)
    usage = Usage(share, (), 512 * MIB, 0, 0, 0, None, swapping=Swapping(on_host))
    tenant = Tenant(Allocation("t", "server", {GPU.uuid: share}), {GPU.uuid: usage})
    listed = describe_tenant(tenant, StateDirectory(tmp_path), {GPU.uuid: GPU}, Census())
    assert cells in list(listing_lines(Listing(tenants=[listed]), None, "utf-8"))[1]


@pytest.mark.parametrize(
    ("swapping", "idle"),
    [(Swapping(), 90), (Swapping(waiting=True), 0), (Swapping(waiting=True, stuck=True), 90)],
)
def test_ps_counts_idle_time_as_the_idle_timeout_does(tmp_path, swapping, idle):
    usage = Usage(Share(GIB), (), 0, 0, 0, 0, 95, swapping=swapping, seconds_since_work=90)
    tenant = Tenant(Allocation("t", "server", {GPU.uuid: usage.share}), {GPU.uuid: usage})
    listed = describe_tenant(tenant, StateDirectory(tmp_path), {GPU.uuid: GPU}, Census())
    assert listed.idle_seconds == usage.seconds_idle == idle
