"""Runs a request's code, then asks the dynamic loader for each GPU library.

The environment's own Python runs this. The argument is a JSON file with the job, which the result replaces.
"""

import ctypes
import json
import os
import sys
import traceback


def run(code):
    """Returns the last line of the error, and the whole of it."""
    try:
        exec(code, {})
    except BaseException as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:300], traceback.format_exc()
    return "", ""


def load(path):
    try:
        ctypes.CDLL(path)
    except OSError as error:
        return str(error)
    return ""


def try_library(path, opens, run_path, driver):
    """Returns why the library does not load, and which of the names that it opens cannot be found."""
    if load("libcuda.so.1"):
        ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)
    error = load(path)
    folders = [folder.replace("$ORIGIN", os.path.dirname(path)) for folder in run_path]
    missing = [name for name in opens if all(load(os.path.join(folder, name)) for folder in ["", *folders])]
    return {"error": error, "missing": missing}


def in_child(function, *arguments):
    """Returns the function's result from a fork, so that one library cannot help or crash the next."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, json.dumps(function(*arguments)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    # A library that registers its operators twice aborts, but only after the loader has linked it.
    return json.loads(text) if text else {"error": "", "missing": []}


def main(path):
    with open(path) as file:
        job = json.load(file)
    error, trace = run(job["code"])
    loads = {
        name: in_child(try_library, os.path.join(job["site"], name), *search, job["driver"])
        for name, search in job["libraries"].items()
    }
    with open(path, "w") as file:
        json.dump({"error": error, "traceback": trace, "loads": loads}, file)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv.pop())
