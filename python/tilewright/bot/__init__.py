"""The `/kernel-bot` comment commands of a kernel repository.

This package imports nothing from the rest of Tilewright, so that a workflow can run it as `python -m bot` from the
folder above, without installing PyTorch or compiling anything.
"""
