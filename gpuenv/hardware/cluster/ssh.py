"""Machines asked over the user's own ssh, with its configuration, keys and jump hosts."""

import re
import time
from collections.abc import Collection, Sequence

from gpuenv.base.errors import InputError
from gpuenv.base.reporting import Reporter
from gpuenv.hardware.cluster.probe import SCRIPT, ask_all, read_answer
from gpuenv.hardware.commands import CommandResult, require_program, run_command
from gpuenv.hardware.description import Description, MachineList
from gpuenv.model.diagnostics import Diagnostic
from gpuenv.model.fleet import describe_names

CONNECT_TIMEOUT_SECONDS = 15
ANSWER_TIMEOUT_SECONDS = 90

_HOST = re.compile(r"\w[\w.@:%/\[\]+-]{0,254}")
_OPTIONS = ("BatchMode=yes", f"ConnectTimeout={CONNECT_TIMEOUT_SECONDS}", "ClearAllForwardings=yes")
# An sshd, such as a jump host's, drops some connections when more than ten arrive at once.
_DROPPED = re.compile(r"exchange_identification|Connection (closed|reset) by")
_RETRY_PAUSES = (0.2, 0.6, 1.5)
_JUMP_FAILED = "stdio forwarding failed"
_HAS_OWN_COMMAND = "Cannot execute command-line and remote command"


def _run_ssh(program: str, host: str, *more_options: str) -> CommandResult:
    options = [word for option in (*_OPTIONS, *more_options) for word in ("-o", option)]
    command = [program, "-T", "-x", *options, "--", host, "sh -s"]
    return run_command(command, timeout=ANSWER_TIMEOUT_SECONDS, stdin=SCRIPT)


def _ask(program: str, host: str) -> Description:
    for pause in (*_RETRY_PAUSES, None):
        outcome = _run_ssh(program, host)
        if _HAS_OWN_COMMAND in outcome.complaint:  # not always given, as OpenSSH before 7.6 refuses it
            outcome = _run_ssh(program, host, "RemoteCommand=none")
        answer = read_answer(outcome.output)
        dropped = _DROPPED.search(outcome.complaint) and _JUMP_FAILED not in outcome.complaint
        if answer or pause is None or not dropped:
            break
        time.sleep(pause)
    return answer or Description(failure=outcome.complaint or "its shell did not run the questions")


def ask_hosts(hosts: Sequence[str], skip: Collection[str], reporter: Reporter) -> MachineList:
    for host in hosts or [""]:
        if not _HOST.fullmatch(host):
            raise InputError(
                f"`{host}` is not a host name",
                hints=["write `HOST` or `USER@HOST`; options go in ~/.ssh/config"],
            )
    program = require_program("ssh", "--ssh", "install OpenSSH's client")
    asked = [host for host in dict.fromkeys(hosts) if host not in skip]
    with reporter.progress(f"asking {describe_names(asked) or 'no host'} over ssh", len(asked)) as advance:

        def ask(host: str) -> Description:
            answer = _ask(program, host)
            advance(1)
            return answer

        answers = dict(zip(asked, ask_all(ask, asked), strict=True))
    bare = [host for host, answer in answers.items() if not (answer.cuda_gpus or answer.failure)]
    notes = (Diagnostic.warning("no-gpu", f"found no NVIDIA GPU on {describe_names(bare)}"),) if bare else ()
    return MachineList([(host, answers.get(host, Description())) for host in dict.fromkeys(hosts)], notes)
