"""Stands in for nvcc, g++ or gcc, and corrects what a package has hard-coded.

Usage: compiler.py SETTINGS.json nvcc|cxx|cc ARGUMENT...
"""

import json
import os
import re
import sys

TYPE_CHECKING = False  # importing typing would slow every compile
if TYPE_CHECKING:
    from typing import Any

ARCHITECTURE_OPTIONS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
HOST_COMPILER_OPTIONS = ("-ccbin", "--compiler-bindir")
ONE_ARCHITECTURE_MODES = ("-ptx", "--ptx", "-cubin", "--cubin", "-optix-ir", "--optix-ir")
FOR_OTHER_TOOLS = re.compile(r"-X[a-z]+$|--[a-z]+-options$")
INJECTED_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
FORGOTTEN_HEADERS = "cfloat,cstdint"  # older g++ and Thrust included them in passing
KEEP_STANDARD = "GPUENV_KEEP_STANDARD"  # in the environment, so that the g++ that nvcc starts agrees
DRAFT_STANDARDS = {"98": 3, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}


def take_options(arguments: "list[str]", names: "tuple[str, ...]") -> "tuple[list[str], list[str]]":
    """Split off these options, as `-a v` or `-a=v`. Return the other arguments, and the values."""
    rest, values = [], []
    remaining = iter(arguments)
    for argument in remaining:
        words = re.split(r"[=\s]", argument.strip(), maxsplit=1)
        if FOR_OTHER_TOOLS.match(argument):
            rest += [argument, next(remaining, "")]
        elif words[0] in names:
            values.append(words[1] if len(words) > 1 else next(remaining, ""))
        else:
            rest.append(argument)
    return rest, values


def with_architectures(arguments: "list[str]", numbers: "list[str]") -> "list[str]":
    rest, values = take_options(arguments, ARCHITECTURE_OPTIONS)
    asked = re.findall(r"(?:sm|compute)_(\d+)([af]?)", " ".join(values))
    # Code written for one chip alone (sm_90a) compiles for no other.
    if (asked and all(suffix for _, suffix in asked)) or "lto_" in " ".join(values):
        return arguments
    if any(mode in rest for mode in ONE_ARCHITECTURE_MODES):
        return [*rest, "-arch=sm_" + numbers[0]]
    suffixes = {number: suffix for number, suffix in asked if suffix}
    flags = ["-gencode=arch=compute_{0},code=sm_{0}".format(n + suffixes.get(n, "")) for n in numbers]
    return rest + flags + ["-gencode=arch=compute_{0},code=compute_{0}".format(numbers[-1])]


def with_standard(arguments: "list[str]", oldest: int) -> "list[str]":
    raised = []
    for previous, argument in zip(["", *arguments], arguments):
        match = re.match(r"(--?std[= ])?((?:c|gnu)\+\+)(\d\w)$", argument)
        if match and (match.group(1) or previous in ("-std", "--std")):
            year = match.group(3)
            if (DRAFT_STANDARDS.get(year) or (int(year) if year.isdigit() else oldest)) < oldest:
                argument = argument[:-2] + str(oldest)
        raised.append(argument)
    return raised


def nvcc_command(arguments: "list[str]", settings: "dict[str, Any]") -> "list[str]":
    before, after = (os.environ.pop(name, "").split() for name in INJECTED_FLAGS)
    if all(re.match(r"(-V|--version|-h|--help|--list-gpu-\w+|-\w+-ls)$", argument) for argument in arguments):
        return [settings["nvcc"], *arguments]
    arguments, _ = take_options(before + arguments + after, HOST_COMPILER_OPTIONS)
    if settings["architectures"]:
        arguments = with_architectures(arguments, settings["architectures"])
    given = {argument.partition("=")[0].lstrip("-") for argument in arguments}
    added = [
        flag
        for flag in settings["nvcc_flags"]
        if "=" not in flag or flag.partition("=")[0].lstrip("-") not in given
    ]
    if {os.path.splitext(argument)[1] for argument in arguments} & {".cu", ".c"} == {".cu"}:
        added.append("--pre-include=" + FORGOTTEN_HEADERS)
    arguments = with_standard(arguments, settings["oldest_standard"])
    return [settings["nvcc"], "-ccbin", os.path.join(settings["bin"], "g++"), *arguments, *added]


def host_command(program: str, arguments: "list[str]", settings: "dict[str, Any]") -> "list[str]":
    arguments = with_standard(arguments, settings["oldest_standard"])
    if settings["any_processor"]:
        arguments = [argument for argument in arguments if not re.match(r"-m(arch|cpu)=native$", argument)]
    if any(argument == "-" or not argument.startswith("-") for argument in arguments):
        arguments = ["-I" + settings["headers"], *arguments, *settings["host_flags"]]
    if "-shared" in arguments:
        arguments = arguments + settings["link_flags"]
    return [settings[program], *arguments]


def main(settings_path: str, program: str, *arguments: str) -> None:
    with open(settings_path, encoding="utf-8") as file:
        settings = json.load(file)
    settings["bin"] = os.path.join(os.path.dirname(settings_path), "bin")
    # ccache looks for the real compiler on PATH, and would find this one again.
    path = [folder for folder in os.get_exec_path() if folder != settings["bin"]]
    os.environ["PATH"] = os.pathsep.join(path)
    if program == "nvcc" and settings["keep_nvcc_standard"]:
        os.environ[KEEP_STANDARD] = "1"
    if KEEP_STANDARD in os.environ:
        settings["oldest_standard"] = 0
    if program == "nvcc":
        command = nvcc_command(list(arguments), settings)
    else:
        command = host_command(program, list(arguments), settings)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
