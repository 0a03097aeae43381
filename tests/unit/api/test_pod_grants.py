import pytest

from aliquot.agent.allocations import find_allocations
from aliquot.agent.pods import GPUPod
from aliquot.api.pod_grants import GRANT_ANNOTATION, HAMI_GRANT_ANNOTATION, GrantedGPU, read_grant
from aliquot.core.errors import InputError
from aliquot.core.quantities import MIB
from aliquot.core.shares import Amount, Priority, Share
from aliquot.kubelet.checkpoint import Assignment
from tests.pods import container, pod

# As the first release wrote it. Every later release must read it.
FIRST = (
    '{"version":1,"pod":"uid-job","node":"n1","containers":{"main":['
    '{"uuid":"GPU-b","memoryMiB":3000,"cores":25,"burst":false,"priority":"high"},'
    '{"uuid":"GPU-a","memoryMiB":15360,"cores":100,"whole":true}]}}'
)


def granted(text, name="job", node="n1"):
    return pod(container(), name=name, nodeName=node, annotations={GRANT_ANNOTATION: text})


def by_hami(text, *containers, init=(), node="n1"):
    annotations = {HAMI_GRANT_ANNOTATION: text, "hami.io/vgpu-node": "n1"}
    return pod(*containers, init=init, nodeName=node, annotations=annotations)


def test_the_first_format_opens():
    grant = read_grant(granted(FIRST))
    assert grant.encode() == FIRST
    slot = Assignment("uid-job", "main", "nvidia.com/gpu", frozenset(["slot-0"]), ())
    (tenant,) = find_allocations([slot], {"uid-job": GPUPod(granted(FIRST), {}, grant)}, [])
    assert (tenant.tenant, tenant.name) == ("uid-job_main", "team/job/main")
    assert [(uuid, share.enforced) for uuid, share in tenant.shares.items()] == [
        ("GPU-b", Share(3000 * MIB, 25, burst=False, priority=Priority.HIGH)),
        ("GPU-a", Share()),
    ]


def test_a_grant_is_void_on_another_pod_or_node():
    assert read_grant(granted(FIRST, name="copy")) is None
    assert read_grant(granted(FIRST, node="n2")) is None
    assert read_grant(by_hami("GPU-a,NVIDIA,1,0:;", container(gpu=1), node="n2")) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version":3,"shape":"new"}', "upgrade"), ("{", "damaged"), (FIRST.replace("3000", "-1"), "damaged")],
)
def test_unreadable_grants(text, message):
    with pytest.raises(InputError, match=message):
        read_grant(granted(text))


@pytest.mark.parametrize(
    "text", [";;GPU-a,NVIDIA,3000,30:;", ",,0,0:;GPU-a,NVIDIA,3000,30:;", "GPU-a,NVIDIA,3000,30:"]
)
def test_hami_grants_of_every_age(text):
    placed = by_hami(text, container("proxy"), container("app", gpu=1), init=[container("fetch")])
    assert read_grant(placed).containers == {"app": (GrantedGPU("GPU-a", 3000, 30),)}


@pytest.mark.parametrize(
    ("sidecar", "held"), [(True, Amount(9000 * MIB, 30, 2)), (False, Amount(5000 * MIB, 20, 1))]
)
def test_sidecars_add_up_and_init_containers_do_not(sidecar, held):
    placed = by_hami(
        "GPU-a,NVIDIA,5000,10:;GPU-a,NVIDIA,4000,20:;",
        container("app", gpu=1),
        init=[container("first", gpu=1, sidecar=sidecar)],
    )
    assert read_grant(placed).amounts(placed) == {"GPU-a": held}
