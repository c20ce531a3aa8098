import os
import subprocess

import pytest

from tests.hardware import servers
from tests.support.nvml import FakeGpu, smi_script, write_program

NODES = {
    "p1": ("gpu:p40:2", ""),
    "p2": ("gpu:p40:2", ""),
    "a1": ("gpu:1", "ib,a30"),
    "x1": ("gpu:1", ""),
    "c1": ("", ""),
}
PARTITIONS = {"old": "p[1-2]", "new": "a1,x1", "all": "p[1-2],a1,x1,c1"}
LISTED = [("a1", ["8.0"], None), ("p1", ["6.1"] * 2, None), ("p2", ["6.1"] * 2, None), ("x1", [None], None)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := servers.missing(servers.SLURM_PROGRAMS):
        pytest.skip(reason)
    with servers.slurm_cluster(tmp_path_factory.mktemp("slurm"), NODES, PARTITIONS) as folder:
        # x1 shows its GPU only to a job that asked for one.
        write_program(
            folder / "nvidia-smi",
            f"""echo $SLURMD_NODENAME >> {folder}/asked
            case $SLURMD_NODENAME$CUDA_VISIBLE_DEVICES in
            p*) {smi_script([FakeGpu("Tesla P40", "6.1")] * 2, "470.256.02", "11.4")};;
            a1*) {smi_script([FakeGpu("NVIDIA A30", "8.0")], "535.183.01", "12.2")};;
            x10) {smi_script([FakeGpu("NVIDIA GeForce RTX 5090", "12.0")], "580.95.05", "13.0")};;
            *) echo No devices were found; exit 6;;
            esac""",
        )
        yield folder


@pytest.fixture
def ask(cluster, gpuenv, monkeypatch):
    monkeypatch.setenv("PATH", f"{cluster}{os.pathsep}{os.environ['PATH']}")
    return lambda *options: gpuenv("detect", "--json", "--slurm", *options)


@pytest.mark.cluster
def test_gres_and_features_give_the_gpus_but_no_drivers(ask, summary, monkeypatch):
    monkeypatch.setenv("SINFO_PARTITION", "old")
    result = ask()
    assert summary(result) == LISTED
    for note in (
        "Slurm does not know the nodes' drivers",
        "no GPU for c1: left out",
        "from the feature `a30`",
    ):
        assert note in result.err


@pytest.mark.cluster
def test_partitions(ask, summary):
    assert summary(ask("--partition", "old", "--driver", "470")) == [
        (n, ["6.1"] * 2, "470") for n in ("p1", "p2")
    ]
    wrong = ask("--partition", "gpu")
    assert wrong.code == 2
    assert "old" in wrong.json["error"]["hints"][0]


@pytest.mark.cluster
def test_a_probe_runs_on_one_node_of_each_kind(ask, summary, cluster):
    (cluster / "asked").write_text("")
    result = ask("--probe")
    assert summary(result) == [
        ("a1", ["8.0"], "535.183.01"),
        ("p1", ["6.1"] * 2, "470.256.02"),
        ("p2", ["6.1"] * 2, "470.256.02"),
        ("x1", ["12.0"], "580.95.05"),
    ]
    assert len({"p1", "p2"} & set((cluster / "asked").read_text().split())) == 1
    assert "p1 and p2 are taken to match" in result.err


@pytest.mark.cluster
@pytest.mark.parametrize(
    "setting",
    ["SLURM_JOB_ID=77", "SLURM_JOB_NODELIST=c1", "SLURM_GPUS=8", "SLURM_CPUS_PER_TASK=32", "SLURM_LABELIO=1"],
)
def test_a_probe_takes_nothing_from_the_job_that_gpuenv_runs_in(ask, summary, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    assert summary(ask("--probe", "--partition", "old"))[0] == ("p1", ["6.1"] * 2, "470.256.02")


@pytest.mark.cluster
def test_a_probe_uses_whichever_partition_takes_the_job(ask, summary):
    subprocess.run(["scontrol", "update", "PartitionName=all", "State=DRAIN"], check=True)
    try:
        result = ask("--probe")
    finally:
        subprocess.run(["scontrol", "update", "PartitionName=all", "State=UP"], check=True)
    assert [driver for _, _, driver in summary(result)][:2] == ["535.183.01", "470.256.02"]


@pytest.mark.parametrize(("state", "code"), [("allocated+", 0), ("mixed-", 0), ("idle!", 0), ("idle*", 3)])
def test_a_state_with_a_flag_is_probed_unless_it_takes_no_job(computer, state, code):
    computer.program("sinfo", f"echo 'g1|gpu*|gpu:1|(null)|{state}'")
    computer.program("srun", 'while [ "$1" != /bin/sh ]; do shift; done; exec "$@"')
    computer.smi(FakeGpu("NVIDIA A30", "8.0"), driver="535.183.01", cuda="12.2")
    assert computer.gpuenv("detect", "--slurm", "--probe")[0] == code


def test_where_a_list_of_partitions_is_refused_each_is_tried(computer):
    computer.program("sinfo", "echo 'g1|closed|gpu:1||idle'; echo 'g1|open|gpu:1||idle'")
    refusal = "echo 'Multiple partition job request not supported' >&2; exit 1"
    run = 'while [ "$1" != /bin/sh ]; do shift; done; exec "$@"'
    computer.program("srun", f'case "$2" in *,*) {refusal};; *=closed) exit 1;; esac; {run}')
    computer.smi(FakeGpu("NVIDIA A30", "8.0"), driver="535.183.01", cuda="12.2")
    assert computer.gpuenv("detect", "--slurm", "--probe")[1]["machines"][0]["driver"] == "535.183.01"


@pytest.mark.cluster
def test_a_kind_that_cannot_run_a_job_fails_until_it_is_skipped(ask, summary):
    subprocess.run(["scontrol", "update", "NodeName=x1,p1", "State=DRAIN", "Reason=test"], check=True)
    try:
        failed = ask("--probe")
        skipped = ask("--probe", "--skip", "x1")
    finally:
        subprocess.run(["scontrol", "update", "NodeName=x1,p1", "State=RESUME"], check=True)
    assert failed.code == 3
    assert "x1: no node can run a job (state drained)" in failed.err
    assert [driver for _, _, driver in summary(skipped)] == ["535.183.01", "470.256.02", "470.256.02"]


@pytest.mark.cluster
@pytest.mark.usefixtures("ask")
@pytest.mark.parametrize(
    "command",
    [
        "scontrol show node",
        "scontrol -o show node",
        "sinfo -o %N|%P|%G|%f|%T",
        "sinfo -O NodeList,Features,Gres",
    ],
)
def test_slurms_own_output_can_be_pasted(paste, summary, command):
    text = subprocess.run(command.split(), capture_output=True, check=True).stdout
    assert sorted(summary(paste(text))) == LISTED


def test_without_slurm_or_its_controller(gpuenv, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    absent = gpuenv("detect", "--slurm")
    write_program(tmp_path / "sinfo", "echo 'Unable to contact slurm controller' >&2; exit 1")
    down = gpuenv("detect", "--slurm")
    assert (absent.code, down.code) == (3, 3)
    assert "`sinfo`, which is not on PATH" in absent.err
    assert "Unable to contact slurm controller" in down.err
