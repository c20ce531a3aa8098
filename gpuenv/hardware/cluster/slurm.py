"""A Slurm cluster, asked through its own commands."""

import os
from collections.abc import Collection, Sequence

from gpuenv.base.errors import InputError, ToolError
from gpuenv.base.reporting import Reporter
from gpuenv.base.text import listing
from gpuenv.hardware.cluster.probe import SCRIPT, ask_all, read_answer
from gpuenv.hardware.commands import require_program, run_command
from gpuenv.hardware.description import Description, MachineList
from gpuenv.hardware.parse.slurm_nodes import SINFO_FORMAT, SlurmNode, describe_nodes
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.fleet import describe_names

SINFO_TIMEOUT_SECONDS = 60
QUEUE_TIMEOUT_SECONDS = 60
NODES_TRIED_PER_KIND = 2

_ON_LOGIN_NODE = "run this on the cluster's login node, or save the output of sinfo there for `--machine`"
_USABLE_STATES = ("idle", "mixed", "completing", "allocated", "planned")
# These say where Slurm is and who pays. srun would take every other one, as set inside a job, for an option.
_KEPT_VARIABLES = ("CONF", "CONF_SERVER", "CLUSTERS", "JWT", "ACCOUNT", "QOS", "WCKEY", "RESERVATION")


def _list_nodes(partitions: Sequence[str]) -> list[SlurmNode]:
    sinfo = require_program("sinfo", "--slurm", _ON_LOGIN_NODE)
    wanted = [name for text in partitions for name in text.split(",")]
    scope = ["--all"] if wanted else []  # a hidden partition counts only when it is named
    # A `SINFO_PARTITION` in the user's profile would hide the other nodes without a word.
    command = [sinfo, "-h", "-N", *scope, "-o", SINFO_FORMAT]
    outcome = run_command(command, timeout=SINFO_TIMEOUT_SECONDS, unset=["SINFO_PARTITION"])
    if outcome.code != 0:
        raise ToolError("sinfo failed", details=[outcome.complaint], hints=["check that `sinfo` works here"])
    rows = (line.split("|") for line in outcome.output.splitlines())
    nodes = [SlurmNode(r[0], r[2], r[3], r[1].removesuffix("*"), r[4]) for r in rows if len(r) == 5]
    existing = list(dict.fromkeys(node.partition for node in nodes))
    if not nodes:
        raise ToolError("sinfo lists no nodes", hints=["check that `sinfo -N` works here"])
    if missing := [name for name in wanted if name not in existing]:
        raise InputError(
            f"Slurm has no partition `{missing[0]}` with nodes", hints=[f"it has {listing(existing)}"]
        )
    return [node for node in nodes if not wanted or node.partition in wanted]


def _readiness(node: SlurmNode) -> int | None:
    """Lower for a node that is likelier to start a job at once; None for one that will not."""
    state = node.state.rstrip("+-!@~#")
    if state not in _USABLE_STATES:
        return None
    return _USABLE_STATES.index(state) + len(_USABLE_STATES) * node.state.endswith(("~", "#"))


def _run_probe(srun: str, node: str, partitions: list[str], *extra: str) -> Description:
    """Of several partitions Slurm takes one that is up and open to this user."""
    job = [f"--nodelist={node}", f"--partition={','.join(partitions)}", "--nodes=1", "--ntasks=1", "--time=2"]
    waiting = [f"--immediate={QUEUE_TIMEOUT_SECONDS}", "--job-name=gpuenv-probe", "--chdir=/", "--quiet"]
    command = [srun, *job, *waiting, *extra, "/bin/sh", "-c", SCRIPT]
    unset = [
        name
        for name in os.environ
        if name.startswith(("SLURM_", "SRUN_")) and name.removeprefix("SLURM_") not in _KEPT_VARIABLES
    ]
    outcome = run_command(command, timeout=QUEUE_TIMEOUT_SECONDS + 150, unset=unset)
    answer = read_answer(outcome.output) or Description(failure=f"srun on {node}: {outcome.complaint}")
    refused_list = answer.failure and len(partitions) > 1 and "partition" in outcome.complaint.lower()
    for partition in partitions if refused_list else ():  # some sites and accounts allow only one
        answer = _run_probe(srun, node, [partition], *extra)
        if not answer.failure:
            break
    return answer


def _probe_kind(srun: str, nodes: list[SlurmNode]) -> Description:
    ranks = {node.name: rank for node in nodes if (rank := _readiness(node)) is not None}
    partitions = list(dict.fromkeys(node.partition for node in nodes))
    answer = Description(failure=f"no node can run a job (state {nodes[0].state})")
    for name in sorted(ranks, key=ranks.__getitem__)[:NODES_TRIED_PER_KIND]:
        # Without a GPU the job need not wait for one; some sites refuse such a job, or hide the driver.
        answer = _run_probe(srun, name, partitions)
        if not answer.cuda_gpus:
            answer = _run_probe(srun, name, partitions, "--gres=gpu:1")
        if answer.cuda_gpus or answer.broken_driver:
            return answer
    return answer if answer.failure else Description(failure="a job there saw no NVIDIA GPU")


def _combined(listed: Description, probed: Description) -> Description:
    """Return the probed node. A job may see only some GPUs, so those that Slurm names beyond them stay."""
    named, found = listed.cuda_gpus, probed.cuda_gpus
    seen = {gpu.capability for gpu in found}
    if len(seen) == 1 and len(set(named)) == 1 and named[0].capability in (None, *seen):
        return probed.with_cuda_gpus(found[:1] * max(len(named), len(found)))
    all_seen = len(found) >= len(named)
    unseen = (gpu for gpu in named if gpu.capability not in seen and (gpu.capability or not all_seen))
    return probed._replace(gpus=(*probed.gpus, *unseen))


def _probed(
    nodes: list[SlurmNode], listed: MachineList, skip: Collection[str], reporter: Reporter
) -> MachineList:
    srun = require_program("srun", "--probe", _ON_LOGIN_NODE)
    described = dict(listed.hosts)
    partitions: dict[str, set[str]] = {}
    for node in nodes:
        partitions.setdefault(node.name, set()).add(node.partition)
    kinds: dict[object, list[SlurmNode]] = {}
    for node in nodes:
        if node.name in described and described[node.name].cuda_gpus and node.name not in skip:
            kinds.setdefault(
                (described[node.name], node.features, frozenset(partitions[node.name])), []
            ).append(node)
    with reporter.progress(f"running a small job on each of {len(kinds)} kinds of node"):
        answers = ask_all(lambda alike: _probe_kind(srun, alike), list(kinds.values()))
    shared = []
    for alike, answer in zip(kinds.values(), answers, strict=True):
        names = list(dict.fromkeys(node.name for node in alike))
        described.update(dict.fromkeys(names, _combined(described[names[0]], answer)))
        if len(names) > 1:
            shared += names
    notes = [note for note in listed.notes if note.code != "gpu-from-feature"]
    if shared:
        notes.append(
            Diagnostic.warning(
                "unprobed",
                f"one node of each kind was probed, and {describe_names(shared)} are taken to match theirs",
            )
        )
    return MachineList(list(described.items()), tuple(notes))


def ask_slurm(
    partitions: Sequence[str], *, probe: bool, skip: Collection[str], reporter: Reporter
) -> MachineList:
    nodes = _list_nodes(partitions)
    listed = describe_nodes(nodes)
    return _probed(nodes, listed, skip, reporter) if probe else listed
