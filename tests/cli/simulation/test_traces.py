import pytest

from cli.simulation import traces, workloads
from gpuslice.text import yaml_reader

NODES = "sn,cpu_milli,memory_mib,gpu,model\nn1,64000,262144,2,T4\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
PODS = HEADER + "a,6000,12288,1,460,T4|A10\nb,500,1024,0,0,\n"
SHAPES = [workloads.Shape(6000, 12288, 1, 460, 460, ("A10", "T4")), workloads.Shape(500, 1024)]


def load(directory, pods=PODS, nodes=NODES):
    for name, content in (("nodes.csv", nodes), ("pods.csv", pods)):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return traces.load(directory / "nodes.csv", directory / "pods.csv")


@pytest.mark.parametrize(
    "saved",
    [
        PODS,
        PODS.replace("\n", "\r\n").encode("utf-8-sig"),
        PODS.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + PODS.replace(",", ";"),
        "\n" + PODS.replace("\n", "\n\n,,,,,\n"),
        PODS.replace(HEADER, HEADER.upper()).replace(",", " , "),
        "\n".join(",".join(reversed(line.split(","))) for line in PODS.splitlines()),
        PODS.replace("12288", '"12,288"').replace("6000", "6.000").replace("460", "460.0"),
        PODS + HEADER,
        f"```csv\n{PODS}# a remark\n```\n",
    ],
)
def test_a_trace_means_the_same_however_it_was_saved(tmp_path, saved):
    assert load(tmp_path, saved) == ([workloads.Machine("n1", 64000, 262144, 2, "T4")], SHAPES)


@pytest.mark.parametrize(
    ("pods", "message"),
    [
        (PODS.replace("460", "0.46"), "pods.csv, line 2: gpu_milli is '0.46'; write a whole number"),
        (PODS.replace("460", "1460"), "line 2: gpu_milli is '1460'; write a whole number from 0 to 1000"),
        (PODS.replace("460", "0"), "line 2: gpu_milli is '0'; with num_gpu 1"),
        (PODS.replace("500", "-5"), "line 3: cpu_milli is '-5'"),
        (PODS.replace("gpu_spec", "gpu_specs"), "unknown column 'gpu_specs'; did you mean 'gpu_spec'"),
        (PODS.replace("T4|A10", "T4,A10"), "line 2: .* has 7 values, and the header has 6"),
        (PODS.replace("T4|A10", '"T4'), "line 2: not valid CSV"),
        (PODS + "Total,6500,13312,1,460,\n", "line 4: 'Total' looks like a row of totals"),
        (NODES, "line 1: there is no column 'num_gpu'"),
        ("", "there is no column 'cpu_milli'"),
        (HEADER, "no pod asks for a GPU"),
        (b"PK\x03\x04\0\0", "save it as CSV"),
    ],
)
def test_a_fault_is_named_with_its_place_and_fix(tmp_path, pods, message):
    with pytest.raises(yaml_reader.DocumentError, match=message):
        load(tmp_path, pods)


def test_two_nodes_cannot_share_a_name(tmp_path):
    with pytest.raises(yaml_reader.DocumentError, match="line 3: sn is 'n1'; line 2 has that name too"):
        load(tmp_path, nodes=NODES + "n1,1,1,1,T4\n")
