"""Whole outputs as snapshots, so that wording is reviewed. `pytest --snapshot-update` rewrites them."""

import os
import re


def stable(text):
    """Return `text` without what differs from run to run: the test's folder and the ports of its servers."""
    return re.sub(r"127\.0\.0\.1:\d+", "HOST", text.replace(os.getcwd(), "CWD"))


def transcript(result):
    """Return all that a user sees of a command."""
    return stable(f"exit {result.code}\n--- stdout\n{result.out}--- stderr\n{result.err}")


def wording(answer):
    """Return every sentence and choice in the JSON of `resolve`, one to a line."""
    if error := answer.get("error"):
        lines = [f"error: {error['message']}", *(f"hint: {hint}" for hint in error["hints"])]
    else:
        lines = [f"variant {answer['variant']}, oldest driver {answer['oldest_driver']}"]
        lines += [f"{gpu['name']}: {gpu['runs']}" for gpu in answer["gpus"]]
        lines += [
            f"{p['name']} {p['version']} ({p['source']}, {p['evidence']}): {p['reason']}"
            for p in answer["packages"]
            if "reason" in p
        ]
        lines += [f"warning: {text}" for text in answer["warnings"]]
        lines += [f"note: {text}" for text in answer["notes"]]
    return stable("\n".join(lines))
