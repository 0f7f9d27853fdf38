import json
import subprocess
import sys

import torch

from tilewright.cli import main


def test_names_torch_the_compilers_and_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "entry").write_bytes(bytes(2**20))
    (tmp_path / "kernels" / ".draft").write_bytes(bytes(2**20))
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["torch"] == torch.__version__
    assert facts["cache"] == f"{tmp_path / 'kernels'} (1 kernels, 1.0 MiB)"
    if torch.version.cuda:
        assert facts["nvidia compiler"].startswith(f"NVRTC {torch.version.cuda}")
    if torch.version.hip:
        assert facts["amd compiler"].startswith("hipRTC")
    if torch.cuda.is_available():
        assert facts["gpu 0"].startswith(torch.cuda.get_device_name(0))

    assert main(["info"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(facts)


def test_importing_opens_no_driver_or_compiler():
    script = """
import torch
mapped = lambda: {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
before = mapped()
import tilewright
print(*[path for path in mapped() - before if any(word in path for word in ("libcuda", "rtc", "hip"))], end="")
"""
    prologue = f"import sys; sys.path[:] = {sys.path!r}\n"
    assert subprocess.check_output([sys.executable, "-c", prologue + script], text=True) == ""
