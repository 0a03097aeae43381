"""The half of bench/prepare.py that runs on the node: calls the agent as the kubelet would, and times it."""

import asyncio
import json
import sys
import time

import grpc

from aliquot.kubelet.dra_plugin import FOLDER_NAME, SOCKET_NAME
from aliquot.kubelet.protos import dra_pb2 as api
from aliquot.kubelet.protos import dra_pb2_grpc

SOCKET = f"unix:/var/lib/kubelet/{FOLDER_NAME}/{SOCKET_NAME}"


async def timed(method, claim):
    asked = api.Claim(namespace=claim["namespace"], name=claim["name"], uid=claim["uid"])
    started = time.perf_counter()
    answer = await method(api.Claims(claims=[asked]))
    milliseconds = 1000 * (time.perf_counter() - started)
    if error := answer.by_uid[claim["uid"]].error:
        sys.exit(f"{claim['name']}: {error}")
    return milliseconds


async def main(claims, at_once):
    async with grpc.aio.insecure_channel(SOCKET) as channel:
        await channel.channel_ready()
        agent = dra_pb2_grpc.DRAPluginStub(channel)
        timings = []
        for method in (agent.NodePrepareResources, agent.NodeUnprepareResources):
            if at_once:
                timings.append(await asyncio.gather(*(timed(method, claim) for claim in claims)))
            else:
                timings.append([await timed(method, claim) for claim in claims])
        return timings[0]


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(json.load(sys.stdin), sys.argv[1] == "at-once"))))
