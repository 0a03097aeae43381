"""Starting tenants on a simulated node, and watching them from outside."""

import json
import os
import select
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from aliquot.limiter.state import StateDirectory

ROOT = Path(__file__).parents[3]
ALIQUOT = (sys.executable, "-m", "aliquot")
ACTOR = (sys.executable, "-m", "tests.integration.limiter.actor")
SWAP_ACTOR = (sys.executable, "-m", "tests.integration.limiter.swap_actor")
# `aliquot run`, which stops itself as Ctrl-Z would, once its booking has come so far.
STOPPING = """
import os, runpy, signal, sys
from aliquot.host import linux
stage, locked = sys.argv.pop(1), False
def hook(event, arguments):
    global stage, locked
    if {"chosen": event == "resource.setrlimit", "marked": event == "os.symlink", "shown": locked}.get(stage):
        stage = None
        os.kill(os.getpid(), signal.SIGSTOP)
    locked |= event == "fcntl.fcntl" and arguments[1] == linux.F_OFD_SETLK
sys.addaudithook(hook)
runpy.run_module("aliquot", run_name="__main__")
"""


class Actor:
    """Calling it evaluates Python in the process, with the names of actor.py."""

    def __init__(self, machine, command, environment):
        self.machine = machine
        self.process = subprocess.Popen(
            command, env=environment, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.pid = self.process.pid
        machine.actors.append(self)

    def tell(self, source):
        """Does not wait, for what blocks or gives no answer."""
        self.process.stdin.write(json.dumps(source).encode() + b"\n")

    def __call__(self, source):
        self.tell(source)
        assert select.select([self.process.stdout], [], [], 60)[0], f"no answer to {source}"
        line = self.process.stdout.readline()
        assert line, f"ended with {self.process.wait()} at {source}"
        return json.loads(line)

    def started(self):
        self("start()")
        return self

    def ready(self):
        """Waits until it runs, with no call to CUDA."""
        self("None")
        return self

    def goes_on(self):
        """Whether `aliquot run`, which may have been stopped, comes to start the actor."""
        self.process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            self.tell("None")
        return bool(self.process.stdout.readline())

    def sibling(self, **variables):
        """Another process of the same tenant."""
        return Actor(self.machine, ACTOR, self("dict(os.environ)") | variables)

    def kill(self):
        self.process.kill()
        self.process.communicate()

    @property
    def tenant(self):
        return self("os.environ['ALIQUOT_TENANT']")

    @property
    def record(self):
        (path,) = self.machine.state.path.glob(f"gpus/*/{self.tenant}.usage")
        return path


class Machine:
    def __init__(self, node):
        self.node, self.state, self.actors = node, StateDirectory(node.state_folder), []

    def run(self, flags="", actor=ACTOR, **variables):
        command = [*ALIQUOT, "run", *flags.split(), "--", *actor]
        return Actor(self, command, self.node.environment() | variables)

    def run_and_stop(self, flags, when):
        command = [sys.executable, "-c", STOPPING, when, "run", *flags.split(), "--", *ACTOR]
        actor = Actor(self, command, self.node.environment())
        assert os.WIFSTOPPED(os.waitpid(actor.pid, os.WUNTRACED)[1])
        return actor

    def fits(self, flags):
        result = self.node.run([*ALIQUOT, "run", *flags.split(), "--", "true"])
        assert result.returncode == 0 or "does not fit" in result.stderr, result.stderr
        return result.returncode == 0

    def capacity(self):
        bare = self.bare()
        size = bare("CUDA().get('cuDeviceTotalMem_v2', 0)")
        bare.kill()
        return size

    def bare(self, **variables):
        return Actor(self, ACTOR, self.node.environment() | variables)

    def held(self, gpu=0):
        return self.node.memory_of(gpu=gpu, managed=True)

    def gpu_percent(self, *actors, seconds=1.5):
        """Each process's part of the coming seconds, by the driver's own count."""
        began, before = time.monotonic(), [self.node.gpu_time_of(actor.pid) for actor in actors]
        time.sleep(seconds)
        after = [self.node.gpu_time_of(actor.pid) for actor in actors]
        return [
            100 * (end - start) / (time.monotonic() - began) for start, end in zip(before, after, strict=True)
        ]

    def usual_percent(self, *actors, seconds=0.5):
        """The same as the median of five windows, so that one pause of a busy host does not count."""
        windows = [self.gpu_percent(*actors, seconds=seconds) for _ in range(5)]
        return [statistics.median(each) for each in zip(*windows, strict=True)]


def eventually(condition, seconds=20):
    """For what a busy machine can delay but never bring about."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
