"""The agent's process: its parts and its probes."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from aliquot.agent import metrics, node_setup
from aliquot.agent.node import Agent
from aliquot.agent.settings import Settings
from aliquot.kube.client import Client

PARTS: tuple[Callable[[Agent], None], ...] = (
    # Metrics
    metrics.install,
    # Node set-up
    node_setup.install,
)


async def run_agent(settings: Settings, namespace: str | None, port: int) -> None:
    async with Client("aliquot-agent") as client:
        agent = Agent(client, namespace or client.namespace, settings)
        for install in PARTS:
            install(agent)

        async def alive(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        async def ready(_: web.Request) -> web.Response:
            # Whether the GPUs are ready is for the GPUNode to say: a bare node must not stall a rollout.
            started = agent.passed_once.is_set()
            return web.Response(text="ok\n") if started else web.Response(status=503, text="starting\n")

        agent.app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready)])
        runner = web.AppRunner(agent.app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, port=port).start()
            async with asyncio.TaskGroup() as group:
                for work in agent.works:
                    group.create_task(work())
        finally:
            await runner.cleanup()
