"""How verdicts on tokens are remembered. tests/e2e/test_metrics.py has the reviews by a real API server."""

import asyncio
from unittest.mock import Mock

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from aliquot.kube.access import MetricsAccess
from aliquot.kube.errors import Unreachable


class Cluster:
    """Knows every token as the user of that name."""

    def __init__(self):
        self.readers, self.now, self.calls, self.away = {"reader"}, 0, 0, False
        self.access = MetricsAccess(self, lambda: self.now)

    async def call(self, method, path, body):
        self.calls += 1
        await asyncio.sleep(0)
        if self.away:
            raise Unreachable("away")
        if token := body["spec"].get("token"):
            return {"status": {"authenticated": True, "user": {"username": token}}}
        return {"status": {"allowed": body["spec"]["user"] in self.readers}}

    def status(self, token=None, peer="10.0.0.2", local="10.0.0.1"):
        """Makes the request at once, since mocks are slow and must not use up a review's time."""
        transport = Mock(get_extra_info={"peername": (peer, 1), "sockname": (local, 9400)}.get)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return self._status(make_mocked_request("GET", "/metrics", headers, transport=transport))

    async def _status(self, request):
        try:
            await self.access.check(request)
        except web.HTTPException as refusal:
            return refusal.status
        return 200


@pytest.mark.parametrize(
    ("peer", "local", "status"),
    [("127.0.0.1", "127.0.0.1", 200), ("::1", "::1", 200), ("127.0.0.6", "10.0.0.1", 401)],
)
async def test_only_a_call_inside_the_pod_needs_no_token(peer, local, status):
    assert await Cluster().status(peer=peer, local=local) == status


async def test_a_right_is_remembered_for_a_while_and_then_lapses():
    cluster = Cluster()
    assert [await cluster.status("reader") for _ in range(3)] == [200] * 3
    assert cluster.calls == 2
    cluster.readers, cluster.now = set(), 121
    assert await cluster.status("reader") == 403


async def test_while_the_api_server_is_away_only_known_readers_stay_in():
    cluster = Cluster()
    await cluster.status("reader")
    cluster.away, cluster.now = True, 600
    assert [await cluster.status(token) for token in ("reader", "new")] == [200, 503]
    cluster.now = 3601
    assert await cluster.status("reader") == 503


async def test_many_strangers_neither_flood_the_api_server_nor_crowd_out_a_reader():
    cluster = Cluster()
    await cluster.status("reader")
    cluster.now, cluster.calls = 121, 0
    statuses = await asyncio.gather(*map(cluster.status, [*map(str, range(100)), "reader"]))
    assert (statuses.count(403), statuses.count(429), statuses[-1], cluster.calls) == (8, 92, 200, 18)
