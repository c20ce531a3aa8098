"""Prints what gpuenv must know about the Python that runs it, as one marked line of JSON."""

import json
import os
import platform
import site
import sys
import sysconfig


def describe() -> "dict[str, object]":
    paths = sysconfig.get_paths()
    own = [paths["purelib"], paths["platlib"]]
    is_venv = sys.prefix != getattr(sys, "real_prefix", sys.base_prefix)
    # virtualenv before 20 brings its own `site`, without these functions.
    shared = site.getsitepackages() if hasattr(site, "getsitepackages") else []
    has_user_site = site.ENABLE_USER_SITE and hasattr(site, "getusersitepackages")
    user = [site.getusersitepackages()] if has_user_site else []
    return {
        "executable": sys.executable,
        "implementation": sys.implementation.name,
        "version": list(sys.version_info[:3]),
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        "platform": sysconfig.get_platform() if os.name == "nt" else sys.platform + "-" + platform.machine(),
        "prefix": sys.prefix,
        "is_venv": is_venv,
        "externally_managed": os.path.exists(os.path.join(paths["stdlib"], "EXTERNALLY-MANAGED")),
        "site_dirs": own + user + shared if is_venv else user + own + shared,
        "purelib": paths["purelib"],
        "platlib": paths["platlib"],
        "scripts": paths["scripts"],
    }


if __name__ == "__main__":
    print("\ngpuenv:" + json.dumps(describe()))
