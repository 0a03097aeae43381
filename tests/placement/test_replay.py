import json
import random

import pytest
from click.testing import CliRunner

from aliquot.cli.replay import command
from aliquot.core.errors import InputError
from aliquot.placement.replay import POLICIES, replay
from aliquot.placement.traces import read_nodes, read_pods

NODES = "sn,cpu_milli,memory_mib,gpu,model\na,64000,262144,2,T4\nb,64000,262144,2,A10\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="pods.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("row", "allocated"),
    [("1,1,1,250,", 100), ("1,1,1,600,", 60), ("1,1,1,250,A10", 50), ("32000,1,1,100,", 10)],
)
def test_the_command_reports_what_arithmetic_predicts(saved, policy, row, allocated):
    files = ["--nodes", saved(NODES, "nodes.csv"), "--pods", saved(f"{HEADER}p,{row}\n")]
    result = CliRunner().invoke(command, [*map(str, files), "--policy", policy, "--json"])
    report = json.loads(result.output)
    assert list(report["allocated"]) == [str(percent) for percent in range(131)]
    assert report["allocated"]["130"] == allocated


def test_the_default_packs_a_mix_that_it_was_not_tuned_on_better_than_binpack(saved):
    chance = random.Random(1)
    nodes = "".join(
        f"n{i},{chance.choice([32, 96])}000,500000,{chance.choice([4, 8])},X\n" for i in range(40)
    )
    shapes = [
        "2000,8000,1,300",
        "4000,8000,1,700",
        "6000,8000,1,400",
        "16000,64000,1,1000",
        "8000,8000,2,1000",
    ]
    cluster = read_nodes(saved(NODES.partition("\n")[0] + "\n" + nodes, "nodes.csv"))
    trace = read_pods(saved(HEADER + "".join(f"p,{shape},\n" for shape in shapes)))
    ours, binpack = (replay(cluster, trace, policy).allocated[100] for policy in ("default", "binpack"))
    assert ours > binpack + 2


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace(",", ";").replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace(",", "\t"), "utf-16"),
        (lambda text: f"```csv\n{text}```\n", "utf-8"),
        (lambda text: "Exported pods\n\n" + text.replace("num_gpu", " Num GPU") + ",,,,,\n", "utf-8"),
        (lambda text: text.replace("460", '"460.0"').replace("6000", "6.0E+03"), "utf-8"),
    ],
)
def test_files_as_spreadsheets_save_them(saved, change, encoding):
    text = HEADER + "p,6000,12288,1,460,T4|A10\n"
    (pod,) = read_pods(saved(change(text), encoding=encoding))
    assert (pod.cpu_milli, pod.containers[0][1].memory_mib, pod.selector.types) == (6000, 460, ("A10", "T4"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no column"),
        (NODES, "has no column num_gpu, gpu_milli"),
        (HEADER + "p,1,1,0,0,\n", "no pod that asks for a GPU"),
        (HEADER + "p,12.000,1,1,500,\n", r"pods.csv:2: cpu_milli is '12.000'"),
        (HEADER + "p,1,1,1,1500,\n", "from 0 to 1000"),
        (HEADER + "p,1,1,1,500,\nTotal,1,1,1,500,\n", "pods.csv:3: this looks like a row of totals"),
        (HEADER + "p,1.5e0,1,1,500,\n", "write a whole number"),
        (HEADER + "p,1,1,1,0,\n", "1000 for whole GPUs"),
    ],
)
def test_bad_traces(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_pods(saved(text))


def test_a_replay_that_would_fill_the_memory_is_refused(saved):
    cluster = read_nodes(saved(NODES + "".join(f"n{i},1,1,64,T4\n" for i in range(30)), "nodes.csv"))
    with pytest.raises(InputError, match="more than 2000000 of these pods"):
        replay(cluster, read_pods(saved(HEADER + "p,1,1,1,1,\n")))
