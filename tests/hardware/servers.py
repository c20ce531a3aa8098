"""Real sshd and real Slurm, on loopback, for the tests and the benchmark."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import time

from tests.support.nvml import write_program

SSH_PROGRAMS = ("/usr/sbin/sshd", "ssh", "ssh-keygen")
SLURM_PROGRAMS = ("slurmctld", "slurmd", "srun", "munged", "unshare", "nsenter", "ip")


def missing(programs):
    """Why these cannot be started here; empty if they can."""
    absent = [name for name in programs if not shutil.which(name)]
    return f"needs {', '.join(absent)}" if absent else "needs root" * (os.geteuid() != 0)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(ready, log):
    deadline = time.monotonic() + 60
    while not ready():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


@contextlib.contextmanager
def running(command, log):
    with log.open("a") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def ssh_hosts(folder, scripts, settings=""):
    """An sshd that answers for each host with its own nvidia-smi, or none. Yields a folder for PATH.

    The `ssh` in it is the real one with a configuration that sends every other name to a closed port.
    """
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    port, log = free_port(), folder / "sshd.log"
    os.makedirs("/run/sshd", exist_ok=True)
    write_program(
        folder / "login", f"echo Welcome; PATH={folder}/hosts/$NODE:/usr/bin:/bin exec $SSH_ORIGINAL_COMMAND"
    )
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"PidFile none\nStrictModes no\nPasswordAuthentication no\nAcceptEnv NODE\n"
        f"ForceCommand {folder}/login\nUsePAM no\nKexAlgorithms curve25519-sha256\n"
        f"SetEnv HOME={folder}\n"  # or the shell reads the developer's own start-up files at each login
    )
    known = ""
    for host, script in scripts.items():
        known += f"Host {host}\n  Port {port}\n  SetEnv NODE={host}\n"
        if script:
            write_program(folder / "hosts" / host / "nvidia-smi", script)
    (folder / "ssh_config").write_text(
        f"{settings}{known}Host *\n  HostName 127.0.0.1\n  Port {free_port()}\n  IdentityFile {folder}/user\n"
        f"  IdentitiesOnly yes\n  IdentityAgent none\n  UserKnownHostsFile {folder}/known\n"
        "  StrictHostKeyChecking accept-new\n  LogLevel ERROR\n"
    )
    write_program(folder / "bin" / "ssh", f'exec {shutil.which("ssh")} -F {folder}/ssh_config "$@"')
    with running(["/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config"], log):
        wait_until(lambda: "Server listening" in log.read_text(), log)
        yield folder / "bin"


def _slurm_settings(folder, nodes, partitions):
    settings = f"""
        ClusterName=test
        SlurmctldHost=localhost(127.0.0.1)
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthInfo=socket={folder}/munge.socket
        SlurmUser=root
        StateSaveLocation={folder}/state
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/%n.pid
        SlurmdSpoolDir={folder}/spool-%n
        SlurmdParameters=config_overrides
        ProctrackType=proctrack/pgid
        SelectType=select/cons_tres
        GresTypes=gpu
        MessageTimeout=5
    """.split()
    devices = []
    for port, (name, (gres, features)) in enumerate(nodes.items(), 17001):
        extra = f" Gres={gres}" * bool(gres) + f" Features={features}" * bool(features)
        settings.append(
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=1{extra}"
        )
        if gres:
            _, *kind, count = gres.split(":")
            files = ",".join(["/dev/null", "/dev/zero"][: int(count)])
            devices.append(f"NodeName={name} Name=gpu {''.join(f'Type={k} ' for k in kind)}File={files}")
    settings += [f"PartitionName={name} Nodes={members}" for name, members in partitions.items()]
    (folder / "slurm.conf").write_text("\n".join(settings) + "\n")
    (folder / "gres.conf").write_text("\n".join(devices) + "\n")


@contextlib.contextmanager
def slurm_cluster(folder, nodes, partitions):
    """A controller and a slurmd for each node, in a network of their own. Yields a folder for PATH."""
    _slurm_settings(folder, nodes, partitions)
    (folder / "state").mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    log = folder / "slurm.log"
    # Slurm cannot resolve 127.0.0.1 while that is the only address.
    setup = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost"
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(
            running(["unshare", "--net", "--uts", "sh", "-c", f"{setup} && echo up && exec sleep 1h"], log)
        )
        wait_until(lambda: "up\n" in log.read_text(), log)
        inside = [
            "nsenter",
            "-t",
            str(network.pid),
            "--net",
            "--uts",
            "env",
            f"SLURM_CONF={folder}/slurm.conf",
        ]
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(
            running(["munged", "-F", "--force", f"--socket={folder}/munge.socket", *files], log)
        )
        wait_until((folder / "munge.socket").exists, log)
        stack.enter_context(running([*inside, "slurmctld", "-D", "-i"], log))
        for name in nodes:
            stack.enter_context(running([*inside, "slurmd", "-D", "-N", name], log))
        for program in ("sinfo", "srun", "scontrol"):
            write_program(
                folder / "bin" / program, f'exec {shlex.join([*inside, shutil.which(program)])} "$@"'
            )
        states = [folder / "bin" / "sinfo", "-h", "-o", "%T"]
        wait_until(lambda: set(subprocess.run(states, capture_output=True).stdout.split()) == {b"idle"}, log)
        yield folder / "bin"
