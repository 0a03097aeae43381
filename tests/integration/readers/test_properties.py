"""What is written down in any ordinary way reads back as it was meant."""

import csv
import io
import json
from fractions import Fraction

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from aliquot.api.dialects.command_line import parse_memory
from aliquot.api.pod_grants import GRANT_ANNOTATION, HAMI_GRANT_ANNOTATION, GrantedGPU, PodGrant, read_grant
from aliquot.api.pods import parse_quantity
from aliquot.core.allocations import Allocation
from aliquot.core.quantities import MIB, format_memory
from aliquot.core.shares import Priority, Share
from aliquot.documents import read_documents
from aliquot.limiter.grant_files import format_grant, parse_grant
from aliquot.placement.traces import read_nodes
from tests.integration.readers.registry import as_file
from tests.pods import container, pod

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)

# Few characters, so that those which mean something to a parser meet each other.
TEXT = st.text("aZ09 .:#-,;'\"\\{}[]&*!|%=/é\U0001f600", max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**18), 10**18) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
SAVED = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
UUIDS = st.uuids().map(lambda uuid: f"GPU-{uuid}")
GRANTED = st.builds(GrantedGPU, UUIDS, st.integers(0, 10**6), st.integers(0, 100))


def saved(text, how):
    return text.replace("\n", how[1]).encode(how[0])


@seeded
@given(VALUES, SAVED, st.sampled_from(["json", "block", "flow"]))
def test_a_document(value, how, style):
    meant = {"value": value}
    text = (
        json.dumps(meant, indent=1)
        if style == "json"
        else yaml.safe_dump(meant, default_flow_style=style == "flow", allow_unicode=True)
    )
    assert [each.value for each in read_documents(saved(text, how), "f")] == [meant]


@seeded
@given(
    st.dictionaries(TEXT.map(lambda text: f"n{text}n"), st.integers(1, 8), min_size=1, max_size=4),
    st.permutations(["sn", "cpu_milli", "memory_mib", "gpu", "model"]),
    st.sampled_from(",;\t|"),
    st.sampled_from([str.lower, str.upper]),
    SAVED,
)
def test_a_trace(gpus, columns, delimiter, case, how):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerow(map(case, columns))
    for name, count in gpus.items():
        row = {"sn": name, "cpu_milli": 8000, "memory_mib": 1024, "gpu": count, "model": "T4"}
        writer.writerows([[row[column] for column in columns], []])
    nodes = read_nodes(as_file(saved(text.getvalue(), how)))
    assert {node.name: len(node.cards) for node in nodes} == gpus


@seeded
@given(st.integers(1, 10**7), st.sampled_from(["{}Mi", "{} mb", "{}M", " {}.0MiB "]))
def test_a_memory_size(mib, form):
    assert parse_memory(form.format(mib)).memory_on(0) == mib * MIB
    assert parse_memory(format_memory(mib * MIB)).memory_on(0) == mib * MIB


@seeded
@given(st.integers(0, 10**9))
def test_a_kubernetes_quantity(number):
    assert parse_quantity(f"{number}m") == parse_quantity(f"{number}e-3") == Fraction(number, 1000)
    assert parse_quantity(f"{number}Gi") == parse_quantity(f"{number * 1024}Mi") == number << 30


@seeded
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=6), st.integers(0, 9))
def test_a_pods_request_is_that_of_its_largest_stage(init, main):
    first = [container(f"init-{n}", cpu=str(cpu), sidecar=stays) for n, (cpu, stays) in enumerate(init)]
    job = pod(container(cpu=str(main)), init=first)
    asked = {each.name: each.asked("cpu") for each in job.all_containers}
    totals = (sum(asked[name] for name in stage) for stage in job.stages())
    assert job.requested("cpu") == max(totals)


@seeded
@given(st.lists(GRANTED, min_size=1, max_size=3).map(tuple))
def test_a_grant_annotation(gpus):
    meant = PodGrant(1, "uid-job", "n", {"main": gpus})
    hamis = "".join(f"{gpu.uuid},NVIDIA,{gpu.memory_mib},{gpu.cores}:" for gpu in gpus) + ";"
    for annotations in ({GRANT_ANNOTATION: meant.encode()}, {HAMI_GRANT_ANNOTATION: hamis}):
        assert read_grant(pod(container(gpu=1), annotations=annotations, nodeName="n")) == meant


SHARES = st.builds(
    Share,
    st.just(0) | st.integers(1, 10**17),
    st.just(0) | st.integers(1, 100),
    st.booleans(),
    st.sampled_from(Priority),
)


@seeded
@given(TEXT | st.just("a\ngpu=b"), st.dictionaries(UUIDS, SHARES, min_size=1, max_size=3))
def test_a_grant_file(name, shares):
    assert parse_grant(format_grant(grant := Allocation("tenant", name, shares))) == grant
