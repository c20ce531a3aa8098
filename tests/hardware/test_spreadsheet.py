import pytest

LAB = [("n1", ["6.1", "6.1"], "470.82"), ("n2", ["8.0"], "550.90")]
SAVED = {
    "plain": "host,gpu,driver\nn1,2x P40,470.82\nn2,A30,550.90\n",
    "european": "\ufeffsep=;\r\nOur GPUs;;\r\n;;\r\nHOSTNAME;GPU Model;Driver Version\r\n"
    "n1;P40 x2;470,82\r\n;;\r\nn2;A30;550,9\r\n",
    "tabs and counts": "Node\tGPUs\tGPU type\tNVIDIA driver\tOwner\n"
    "n1\t2\tP40\t470.82\tx\nn2\t1\tA30\t550.90\nTotal\t3\n",
    "count column": 'Name,# of GPUs,Card,Driver\nn1,2.0,P40,\'470.82\nn2,,A30,"=""550.90"""\n',
    "memory": 'host,gpu,driver\nn1,2 Tesla P40,470.82\nn2,"A30, 24 GB",550.90\n',
    "row per card": "host,gpu,driver\nn1,P40,470.82\nn2,A30,550.90\nn1,P40,470.82\n",
    "merged cells": "host,gpu,driver\nn1,P40,470.82\n,P40,\nhost,gpu,driver\nn2,A30,550.90 (CUDA 12.4)\n",
    "list in a cell": 'host,gpu,driver,notes\nn1,"P40, P40",470.82,"two\nlines"\nn2,A30,550.90,\n',
    "column per card": "server,GPU 1,GPU 2,driver\nn1,P40,P40,470.82\nn2,A30,-,550.90\n",
    "markdown": "| host | GPU | driver |\n|---|---|---|\n"
    "| n1 | 2 \u00d7 P40 | 470.82 |\n| n2 | A30 | 550.90 |\n",
    "nvidia-smi per host": "host, name, driver_version\n"
    "n1, Tesla P40, 470.82\nn1, Tesla P40, 470.82\nn2, A30, 550.90\n",
    "count beside model": "Host,GPUs,Model,Driver\nn1,2,P40,470.82\nn2,1,A30,550.90\n",
    "the server's model": "Host,GPUs,Model,Driver\nn1,2x P40,R740,470.82\nn2,A30,R750,550.90\n",
    "own headings": "host,gpu,driver date,installed driver\nn1,2x P40,2021,470.82\nn2,A30,2024,550.90\n",
    "display chips": "host,gpu,driver\nn1,ASPEED AST2500 + 2x P40,470.82\n"
    'n2,"A30, Intel(R) UHD Graphics 770",550.90\n',
    "no header": "n1,P40,470.82\nn1,P40,470.82\nn2,A30,550.90\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_however_it_was_saved(paste, summary, form):
    assert summary(paste(SAVED[form])) == LAB


def test_gaps_are_kept_apart(paste, summary):
    result = paste("host,gpu,driver\nblank,,\ncpu,none,n/a\nsome,?,535\nnew,A30,unknown\n")
    assert summary(result) == [("cpu", [], None), ("some", [None], "535"), ("new", ["8.0"], None)]
    assert "names no GPU for blank" in result.err


def test_further_columns(paste):
    result = paste(
        "host,gpu,compute capability,cuda,OS,arch,glibc\na,titan x,6.1,11.4,Rocky 8,aarch64,2.28\n"
    )
    (machine,) = result.json["machines"]
    assert machine["gpus"] == [{"name": "titan x", "capability": "6.1"}]
    assert (machine["cuda"], machine["platform"], machine["assumed"]) == ("11.4", "linux-aarch64", [])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,T4,535\nb,T4,latest", "line 3: `latest` is not an NVIDIA driver version"),
        ("a,T4,535\na,T4,470", "line 3: a is listed again with another driver"),
        ("a,T4,A30,535", "line 2 has more cells"),
        ('a,T4,"535\nb,K80,470', "row of `a` is never closed"),
        ("", "no row with a GPU"),
    ],
)
def test_a_doubtful_row_is_named(paste, rows, message):
    result = paste(f"host,gpu,driver\n{rows}\n")
    assert result.code == 2
    assert message in result.err


def test_a_machine_that_looks_like_a_comment_is_named(paste):
    result = paste("host,gpu,driver\n# the lab\nn1,A30,535\n#2 desk,2x GTX 1080,535\nTotal,3,\n")
    assert "taking #2 desk in pasted for comments" in result.err


def test_an_old_system_gives_its_glibc(paste):
    systems = ["CentOS Linux 7.9", "Ubuntu 18.04 LTS", "Amazon Linux 2", "Amazon Linux 2023", "Rocky 8.7"]
    result = paste("gpu,os\n" + "".join(f"T4,{system}\n" for system in systems))
    assert [m["glibc"] for m in result.json["machines"]] == ["2.17", "2.27", "2.26", "2.28", "2.28"]
