"""Doors in graphs."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from aliquot.core.libraries import LIMITER, SIMULATED_DRIVER
from aliquot.gpu.kernels import PTX
from aliquot.limiter.records import read_usage
from native import build
from tests.integration.conformance.graphs import (
    DEVICE_LAUNCH,
    FUNCTIONS,
    PROGRAMMATIC_EDGE,
    USE_NODE_PRIORITY,
)
from tests.integration.limiter.programs import compile_program
from tests.integration.limiter.tenants import ALIQUOT, eventually


class Lower:
    """A tenant that runs graphs. Its executable graph is called `it`."""

    def __init__(self, machine, flags="", **variables):
        self.machine, self.ask = machine, machine.run(flags, **variables).started()
        self.ask("from tests.integration.limiter.graph_actor import *")
        self.record = self.ask.record

    def times(self):
        usage = read_usage(self.record)
        return usage.graph_seconds_with_doors, usage.graph_seconds_without_doors

    def launch(self, source="run(it)"):
        """The result, and whether that launch was counted as one with doors: None if it was not counted."""
        before, result, after = self.times(), self.ask(source), self.times()
        return result, None if after == before else after[1] == before[1]

    def meet_higher(self):
        self.higher = self.machine.run("--priority high").started()
        eventually(lambda: self.launch()[1] is not None)

    def await_doors(self):
        """A graph that was mistimed as very short is counted as having doors before it has any."""

        def has_them():
            before = self.times()[0]
            return self.launch()[1] and self.times()[0] - before > 0.001

        eventually(has_them)

    def get_doors(self):
        self.meet_higher()
        self.await_doors()

    def hold_up(self):
        """Gives the higher tenant work while the graph is on the GPU, and then lets the graph go on."""
        self.ask("launch_held(it)")
        self.higher("keep_busy(nanoseconds=20 * MS)")
        eventually(lambda: self.record.read_bytes()[23])  # parked
        self.ask("released.value = 1")


@pytest.fixture
def lower(machine):
    return Lower(machine)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_graph_from_before_the_higher_tenant_stops_for_it_and_is_freed_by_its_failure(lower, fault):
    lower.ask("graph, _ = marking(); it = instantiate(graph); cuda.call('cuGraphDestroy', graph)")
    assert lower.launch() == ([1], None)
    lower.get_doors()
    lower.hold_up()
    time.sleep(0.2)
    assert not lower.ask("is_done()")
    os.kill(lower.higher.pid, fault)
    assert lower.ask("graphs.marks()") == [1]


def test_a_graph_is_launched_without_doors_while_another_thread_stands_at_a_full_stream(lower):
    lower.ask("it = instantiate(marking()[0])")
    lower.get_doors()
    launch = "cuda.call('cuGraphLaunch', it, stream); cuda.synchronize(stream); full.stands()"
    for change in ("it = instantiate(marking()[0])", "graphs.update(it, marking(mark=2)[0])"):
        lower.ask(f"{change}; full = FullStream()")
        stands, with_doors = lower.launch(launch)
        assert stands and not with_doors, change
        lower.ask("full.release()")
        lower.await_doors()


def test_a_graph_gets_doors_while_another_thread_is_in_a_copy(lower):
    lower.ask("it = instantiate(marking()[0])")
    lower.get_doors()
    lower.ask("it = instantiate(marking()[0]); block_in_copy()")
    eventually(lambda: lower.launch("cuda.call('cuGraphLaunch', it, stream); cuda.synchronize(stream)")[1])


def test_the_programs_graph_is_left_as_it_was_and_later_changes_to_it_do_not_run(lower):
    shape = "graphs.nodes(graph), graphs.edges(graph)"
    before = lower.ask(f"graph, node = marking(); {shape}")
    lower.ask("it = instantiate(graph); graphs.change(node, 'kernel', 2)")
    lower.get_doors()
    assert (lower.launch(), lower.ask(shape)) == (([1], True), before)


@pytest.mark.parametrize("made", ["captured", "marking"])
def test_a_new_graph_gets_doors_whatever_the_program_does_with_it_afterwards(lower, made):
    fates = {
        "pass": [1],
        "cuda.call('cuGraphDestroy', graph); make(mark=2)": [1],
        "make(mark=2); graphs.add(graph, 'memset', 2, [node])": [1],
        "graphs.add(graphs.clone(graph), 'memset', 2); cuda.call('cuGraphDestroy', graph)": [1],
        "graphs.change(node, 'kernel', 2)": [1],
        "graphs.add(graph, 'memset', 2, [node]); cuda.call('cuGraphDestroy', graph)": [1],
        "other = instantiate(graph); cuda.call('cuGraphExecDestroy', it); it = other": [1],
        "graphs.change_in(it, node, 'kernel', 2); cuda.call('cuGraphDestroy', graph)": [2],
        "cuda.call('cuGraphDestroy', graph); graphs.update(it, make(mark=2)[0])": [2],
        "graphs.change(node, 'kernel', 2); graphs.update(it, graph)": [2],
    }
    lower.ask(f"it = instantiate(marking()[0]); make = {made}")
    lower.get_doors()
    for fate, marks in fates.items():
        assert lower.ask(f"graph, node = make(); it = instantiate(graph); {fate}; run(it)") == marks, fate
        lower.await_doors()
        assert lower.launch() == (marks, True), fate


def test_a_captured_graph_stays_the_programs_until_that_destroys_it(lower):
    lower.ask("graph, _ = captured(); cuda.call('cuGraphExecDestroy', instantiate(graph))")
    assert lower.ask("run(instantiate(graph))") == [1]
    exists = "cuda.status('cuGraphGetNodes', graph, None, byref(c_uint64())) == 0"
    lower.ask("graph, _ = captured(); it = instantiate(graph); cuda.call('cuGraphDestroy', graph)")
    assert not lower.ask(f"cuda.call('cuGraphExecDestroy', it); {exists}")


def test_changes_to_nodes_reach_the_copy_before_and_after_it_is_built(lower):
    lower.ask(f"graph, last = marking(mark=0); nodes = {{}}; kinds = {list(FUNCTIONS)}")
    lower.ask("for kind in kinds: nodes[kind] = last = graphs.add(graph, kind, 0, [last])")
    lower.ask("it = instantiate(graph)")
    lower.ask("for mark, kind in enumerate(kinds, 1): graphs.change_in(it, nodes[kind], kind, mark)")
    lower.get_doors()
    marks = list(range(len(FUNCTIONS) + 1))
    assert lower.launch() == (marks, True)
    for mark, kind in enumerate(FUNCTIONS, 1):
        lower.ask(f"graphs.change_in(it, nodes[{kind!r}], {kind!r}, 15)")
        assert lower.launch() == ([0, *marks[mark + 1 :], 15], True), kind


def test_a_change_to_a_node_of_a_child_reaches_the_copy(lower):
    lower.ask("graph, child = marking('child'); (node,) = graphs.nodes(graphs.child_of(child))")
    lower.ask("it = instantiate(graph); graphs.change_in(it, node, 'kernel', 2)")
    lower.get_doors()
    assert lower.launch() == ([2], True)
    assert lower.launch("graphs.change_in(it, node, 'kernel', 3); run(it)") == ([3], True)


def test_updates_enabling_and_changes_to_nodes_can_be_mixed(lower):
    enable = "cuda.call('cuGraphNodeSetEnabled', it, node, {})".format
    lower.ask(f"graph, node = marking(); it = instantiate(graph); {enable(0)}")
    lower.get_doors()
    for change, marks in [
        ("pass", []),
        (enable(1), [1]),
        ("graphs.update(it, marking(mark=2)[0])", [2]),
        ("graphs.change_in(it, node, 'kernel', 3)", [3]),
        (enable(0), []),
        ("graphs.update(it, marking(mark=4)[0])", []),
        (enable(1), [4]),
        ("assert graphs.update(it, marking('memset', 5)[0])", [4]),
    ]:
        assert lower.ask(f"{change}; run(it)") == marks, change
        lower.await_doors()
        assert lower.ask("run(it)") == marks, change


def test_where_nodes_cannot_be_paired_the_programs_own_graph_runs_until_the_next_update(lower):
    lower.ask("def forked(mark): graph, node = marking(mark=mark); chain(graph); return graph, node")
    lower.ask("graph, node = forked(1); it = instantiate(graph)")
    lower.get_doors()
    assert lower.launch("graphs.update(it, forked(2)[0]); run(it)") == ([2], True)
    assert lower.launch("graphs.change_in(it, node, 'kernel', 3); run(it)") == ([3], False)
    lower.ask("graphs.update(it, forked(4)[0])")
    eventually(lambda: lower.launch() == ([4], True))


@pytest.mark.parametrize(
    "ending",
    [
        "cuda.call('cuGraphExecDestroy', it)",
        "graphs.update(it, marking('child', 2)[0])",
        "graphs.change_in(it, node, 'child', 2)",
    ],
)
def test_a_user_object_ends_when_it_would_without_a_copy(lower, ending):
    lower.ask("graph, node = marking('child'); graphs.give_user_object(graphs.child_of(node), 7)")
    lower.ask("it = instantiate(graph)")
    lower.get_doors()
    lower.ask("empty = graphs.parameters('any child', 1); cuda.call('cuGraphNodeSetParams', node, empty)")
    assert lower.ask("graphs.called") == []
    assert lower.ask(f"{ending}; graphs.called") == [7]


ALLOCATING = """
graph, node = marking()
allocation = api.AllocNode(api.PoolProperties(api.PINNED, 0, api.Location(api.ON_DEVICE, 0)), size=MIB)
node = cuda.get('cuGraphAddMemAllocNode', graph, None, 0, byref(allocation))
cuda.get('cuGraphAddMemFreeNode', graph, byref(c_uint64(node)), 1, allocation.address)
it = instantiate(graph)
"""
PROGRAMMATIC = f"""
graph = graphs.create()
last = chain(graph, length=24, edge={PROGRAMMATIC_EDGE})
graphs.link(graph, last, graphs.add(graph, 'kernel', 1), {PROGRAMMATIC_EDGE})
it = instantiate(graph)
"""


def test_graphs_that_cannot_take_doors_run_as_they_are_and_are_counted(lower):
    lower.ask(f"it = instantiate(marking()[0], {USE_NODE_PRIORITY})")
    lower.get_doors()
    for source in (
        ALLOCATING,
        PROGRAMMATIC,
        f"it = instantiate(marking()[0], {DEVICE_LAUNCH})",
        "graph, node = marking(); graphs.make_device_updatable(node); it = instantiate(graph)",
    ):
        lower.ask(source)
        eventually(lambda: lower.launch()[1] is not None)
        assert lower.launch() == ([1], False), source


def test_after_a_resize_from_high_priority_a_graph_gets_doors_or_is_counted_as_without(machine):
    lower = Lower(machine, "--priority high")
    lower.ask("graph, _ = marking(); it = instantiate(graph); cuda.call('cuGraphDestroy', graph)")
    lower.ask("updated = instantiate(marking()[0]); graphs.update(updated, marking(mark=2)[0])")
    machine.node.run([*ALIQUOT, "resize", lower.ask.tenant, "--priority=low"], check=True)
    lower.get_doors()
    assert lower.launch() == ([1], True)
    eventually(lambda: lower.launch("run(updated)")[1] is not None)
    assert lower.launch("run(updated)") == ([2], False)


def test_top_and_the_metrics_tell_of_graphs_without_doors(machine, lower):
    def report(command):
        return machine.node.run([*ALIQUOT, command], check=True).stdout

    lower.ask("it = instantiate(marking()[0])")
    lower.get_doors()
    assert "could not stop" not in report("top")
    lower.ask(f"it = instantiate(marking()[0], {DEVICE_LAUNCH})")
    eventually(lambda: lower.launch()[1] is False)
    with_doors, without = lower.times()
    assert f"{without / (with_doors + without):.0%} of its time in graphs could not stop" in report("top")
    series = re.findall(r'^aliquot_tenant_graph_seconds_total.*doors="(\w+)"} (.+)', report("metrics"), re.M)
    assert {doors: float(value) for doors, value in series} == {"true": with_doors, "false": without}


def test_a_copy_that_does_not_fit_is_done_without_and_gives_way_to_the_program(machine):
    lower = Lower(machine, "--memory 256Mi")
    lower.ask("it = instantiate(marking()[0]); taken = fill(2 * MIB)")
    lower.meet_higher()
    assert lower.launch() == ([1], False)
    lower.ask("for address in taken: cuda.free(address)")
    lower.await_doors()
    assert lower.ask("len(fill(2 * MIB)) - len(taken)") == 0
    assert lower.launch() == ([1], False)


def second_launch_waits(lower, between, call="cuGraphLaunch"):
    """Launches behind a stream that is held up, and then on a stream that is not."""
    lower.ask("hold, hold_at = new_flag(); other = cuda.create_stream(); released.value = 1")
    lower.ask("cuda.call('cuStreamWaitValue32_v2', stream, hold_at, 1, 1)")
    lower.ask("cuda.call('cuGraphLaunch', it, stream)")
    between()
    lower.ask(f"cuda.call({call!r}, it, other)")
    time.sleep(0.2)
    return lower.ask("waits = not is_done(other); hold.value = 1; cuda.synchronize(); waits")


def test_launches_stay_in_order_when_the_copy_takes_over(lower):
    lower.ask("it = instantiate(marking()[0])")

    def higher_comes():
        lower.machine.run("--priority high").started()
        time.sleep(0.2)

    assert second_launch_waits(lower, higher_comes)
    lower.await_doors()


@pytest.mark.parametrize("call", ["cuGraphLaunch", "cuGraphUpload"])
def test_launches_stay_in_order_when_the_copy_is_given_up(lower, call):
    lower.ask("it = instantiate(marking()[0])")
    lower.get_doors()
    assert second_launch_waits(lower, lambda: (lower.higher.kill(), time.sleep(0.2)), call)


def test_a_launch_is_refused_under_capture_as_ever_and_a_copy_ruins_no_capture(lower):
    lower.ask("it = instantiate(marking()[0]); other = cuda.create_stream()")
    lower.get_doors()
    lower.ask("capture(other, lambda: cuda.call('cuGraphLaunch', instantiate(marking(mark=2)[0]), stream))")
    assert lower.ask("graphs.marks()") == [2]
    lower.ask("cuda.call('cuStreamBeginCapture_v2', other, api.GLOBAL)")
    assert lower.launch("cuda.status('cuGraphLaunch', it, other)") == (900, None)


CHURN = """
def churn(own):
    cuda.call('cuCtxSetCurrent', graphs.context)
    on, graph = cuda.create_stream(), c_uint64()
    for _ in range(25):
        cuda.call('cuStreamBeginCapture_v2', on, api.THREAD_LOCAL)
        for _ in range(20):
            cuda.launch(spin, MS // 20, stream=on)
        cuda.launch(graphs.kernels['set_flag'], graphs.memory + 4 * own, stream=on)
        cuda.call('cuStreamEndCapture', on, byref(graph))
        executable = instantiate(graph)
        if own % 2:
            graphs.add(graph, 'memset', 15)
        cuda.call('cuGraphDestroy', graph)
        for each in (executable, it, executable):
            cuda.call('cuGraphLaunch', each, on)
        cuda.call('cuGraphExecDestroy', executable)
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(4).map(churn, range(2, 6)))
"""


def test_threads_make_change_share_and_destroy_graphs_at_once(machine):
    lower = Lower(machine, MALLOC_PERTURB_="165")
    lower.ask("it = instantiate(captured()[0])")
    lower.get_doors()
    lower.ask(CHURN)
    assert lower.ask("graphs.marks()") == [1, 2, 3, 4, 5]


def test_a_context_that_has_ended_leaves_doors_to_the_next(lower):
    lower.ask("it = instantiate(marking()[0])")
    lower.get_doors()
    lower.ask("cuda.call('cuDevicePrimaryCtxReset_v2', 0); cuda.call('cuGraphExecDestroy', it); start()")
    lower.ask("del sys.modules['tests.integration.limiter.graph_actor']")
    lower.ask("from tests.integration.limiter.graph_actor import *")
    lower.ask("it = instantiate(marking(mark=2)[0])")
    eventually(lambda: lower.launch() == ([2], True))


def test_every_path_gets_doors_and_the_order_of_nodes_stays(machine, tmp_path):
    parts = ("graphs/splice.c", "graphs/outline.c", "table.c")
    sources = [*(build.NATIVE / "limiter" / part for part in parts), SIMULATED_DRIVER / "libcuda.so.1"]
    result = machine.node.run([compile_program("splice.c", tmp_path / "test", *sources), PTX])
    assert (result.returncode, result.stderr) == (0, "")


def test_every_function_that_can_change_a_graph_is_hooked():
    header = Path(build.header_flags()[1], "cuda.h").read_text()
    taking_one = set(re.findall(r"CUDAAPI (cu\w+)\([^)]*CUgraph(?:Exec|Node)? ", header))
    exported = set(re.findall(r"cu\w+", subprocess.check_output(["nm", "-D", LIMITER], text=True)))
    assert {name for name in taking_one - exported if "Get" not in name} == {
        "cuGraphDebugDotPrint",
        "cuGraphNodeFindInClone",
        *(f"cuStreamUpdateCaptureDependencies{suffix}" for suffix in ("", "_ptsz", "_v2")),
    }
