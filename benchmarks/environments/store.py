"""Results that are kept between runs."""

import hashlib
import json
import tempfile
from pathlib import Path


def digest(key):
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]


class Store:
    """A folder of JSON files, each named for its key."""

    def __init__(self, folder):
        self._folder = folder

    def get(self, key):
        path = self._folder / digest(key)
        return json.loads(path.read_text()) if path.exists() else None

    def put(self, key, value):
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self._folder, prefix=".", delete=False) as file:
            json.dump(value, file)
        Path(file.name).replace(self._folder / digest(key))
        return value

    def values(self):
        return [json.loads(path.read_text()) for path in sorted(self._folder.glob("[!.]*"))]
