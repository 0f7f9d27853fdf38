"""A repository with the kernels of kernels-community, and a comment on its pull request."""

import json

from .github_stand_in import COMMENTED_AT

BACKENDS = {
    "activation": "cuda rocm metal cpu",
    "flash-attn2": "cuda xpu cpu",
    "megablocks": "cuda rocm xpu cpu",
    "paged-attention": "cuda rocm metal",
    "relu": "cpu cuda rocm xpu metal",
    "rmsnorm": "cpu xpu",
    "rotary": "cuda xpu cpu",
    "scattermoe": "cuda rocm xpu",
    "sonic-moe": "cuda",
    "vllm-moe": "cuda",
}


def manifest(backends):
    return f"[general]\nbackends = {json.dumps(backends.split())}\n".encode()


FILES = {f"{kernel}/build.toml": manifest(backends) for kernel, backends in BACKENDS.items()}
FILES[".github/kernel-bot.toml"] = b'windows = ["relu", "activation"]'
REPOSITORY = {"repository": {"full_name": "acme/kernels", "default_branch": "main"}}


def event(text, user="writer", kind="User", association="MEMBER"):
    comment = {"id": 7, "body": text, "created_at": COMMENTED_AT, "author_association": association}
    return REPOSITORY | {
        "action": "created",
        "issue": {"number": 123, "pull_request": {}},
        "comment": comment | {"user": {"login": user, "type": kind}},
    }
