"""Small builds, such as anybody might publish."""

import base64
import hashlib
import json
import uuid

from tilewright.hub import System

HERE = f"torch-stable-abi210-cpu-{System.detect().cpu}-linux"


def build(variant=HERE, files=None, *, answer=42, algorithm="sha256", metadata=None):
    """A repository's files, for one variant. Its module has an `answer`, and counts its imports in `sys`."""
    files = files or {
        "__init__.py": b"import sys\nsys.kernel_imports.append(__name__)\nfrom .parts.inner import answer\n",
        "parts/inner.py": b"answer = %r\n" % answer,
        "parts/__init__.py": b"",
        "weights.so.bin": bytes(range(256)) * 400,
    }
    hashes = {name: base64.b64encode(hashlib.new(algorithm or "md5", data).digest()) for name, data in files.items()}
    table = {
        "name": "tiny-kernel",
        "id": f"_tiny_kernel_cpu_{uuid.uuid4().hex}",
        "version": 1,
        "license": "MIT",
        "python-depends": [],
        "backend": {"type": "cpu"},
        "digest": algorithm and {"algorithm": algorithm, "files": {name: h.decode() for name, h in hashes.items()}},
    }
    files = files | {"metadata.json": json.dumps(table | (metadata or {})).encode()}
    return {f"build/{variant}/{name}": data for name, data in files.items()}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
