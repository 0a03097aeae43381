import select
from ctypes import byref, c_int

import pytest

RUNNING, LOCKED, CHECKPOINTED = range(3)

HOLDER = """
    cuda = CUDA()
    cuda.open_context()
    address = cuda.allocate(256 << 20)
    cuda.write(address, b"kept")
    print("ready", flush=True)
    input()
    {meanwhile}
    print(cuda.read(address, 4).decode(), flush=True)
    input()
"""


def take(cuda, pid, step):
    state = c_int()
    cuda.call(f"cuCheckpointProcess{step}", pid, None)
    cuda.call("cuCheckpointProcessGetState", pid, byref(state))
    return state.value


def start_holder(card, meanwhile=""):
    child = card.start(HOLDER.format(meanwhile=meanwhile))
    assert child.stdout.readline() == "ready\n"
    return child


def test_a_checkpointed_process_holds_nothing_and_waits_until_it_is_unlocked(card, cuda):
    child = start_holder(card)
    before = card.held(child.pid)
    assert (take(cuda, child.pid, "Lock"), card.held(child.pid)) == (LOCKED, before)
    assert (take(cuda, child.pid, "Checkpoint"), card.held(child.pid)) == (CHECKPOINTED, 0)
    print(file=child.stdin, flush=True)
    assert (take(cuda, child.pid, "Restore"), card.held(child.pid)) == (LOCKED, pytest.approx(before, abs=8))
    assert not select.select([child.stdout], [], [], 0.1)[0]
    assert take(cuda, child.pid, "Unlock") == RUNNING
    assert child.stdout.readline() == "kept\n"


def test_a_process_can_checkpoint_itself(card):
    steps = ("Lock", "Checkpoint", "Restore", "Unlock")
    child = start_holder(card, f"[cuda.call('cuCheckpointProcess' + s, os.getpid(), None) for s in {steps}]")
    print(file=child.stdin, flush=True)
    assert child.stdout.readline() == "kept\n"


def test_a_checkpointed_process_waits_in_nvml_too(card, cuda):
    child = card.start(f"""
        from aliquot.gpu.nvml import NVML
        CUDA().open_context()
        with NVML() as nvml:
            while True:
                listed = [one.pid for one in nvml.processes("{card.uuid}") if one.memory]
                print(os.getpid() in listed, flush=True)
                input()
    """)
    assert child.stdout.readline() == "True\n"
    for step in ("Lock", "Checkpoint"):
        take(cuda, child.pid, step)
    print(file=child.stdin, flush=True)
    assert not select.select([child.stdout], [], [], 0.3)[0]
    for step in ("Restore", "Unlock"):
        take(cuda, child.pid, step)
    assert child.stdout.readline() == "True\n"
