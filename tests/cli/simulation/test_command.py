import json
import sys

import pytest
from click import testing

from bench import __main__ as bench_main
from cli import main


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu,model\nn1,64000,9999,4,T4\n")
    (tmp_path / "pods.csv").write_text("cpu_milli,memory_mib,num_gpu,gpu_milli\n1000,1,1,400\n")
    files = ["--nodes", "nodes.csv", "--pods", "pods.csv"]
    return lambda *args: testing.CliRunner().invoke(main.main, ["simulate", *files, *args])


def test_one_strategy_is_one_object(simulate):
    result = simulate("--strategy", "least-waste", "--seed", "3", "-o", "json")
    assert result.stderr == ""
    assert json.loads(result.stdout) == {
        "strategy": "least-waste",
        "seeds": [3],
        "allocatedAt100": 80,
        "lostAt90": 10,
        "multiGpuRefused": 0,
        "cpuOnlyRefused": 0,
    }


def test_strategies_are_compared_and_drawn(simulate, tmp_path):
    result = simulate("--strategy", "binpack,spread", "--seed", "1-2", "--plot", "load.svg")
    assert [line.split()[:2] for line in result.stdout.splitlines()[1:]] == [
        ["binpack", "80.00%"],
        ["spread", "80.00%"],
    ]
    assert "spread" in (tmp_path / "load.svg").read_text()


def test_a_plot_without_matplotlib_says_what_to_install(simulate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in simulate("--plot", "load.png").stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--strategy", "binpak"], "did you mean 'binpack'?"),
        (["--seed", "5-1"], "'5-1' is not a seed"),
        (["--policy", "edit.yaml"], "--policy needs --from-cluster"),
        (["--from-cluster"], "--nodes is for traces"),
        (["--pods", "absent.csv"], "absent.csv: cannot read it"),
        (["--plot", "load.txt"], "end its name with one of .png"),
    ],
)
def test_a_slip_gets_its_fix(simulate, args, message):
    result = simulate(*args)
    assert result.exit_code != 0
    assert message in result.stderr


def test_a_benchmark_that_needs_traces_is_skipped_without_them(capsys):
    bench_main.run_all({"packing": bench_main.benchmarks()["packing"]}, None)
    assert "packing: skipped" in capsys.readouterr().err
