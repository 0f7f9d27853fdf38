"""`tilewright mask`, and the picture that a notebook shows."""

import io
import struct
import sys
import zlib

import pytest
import torch

from real_world_mods import causal
from tilewright.cli import main, mask
from tilewright.flex import create_block_mask

SOURCE = """
import torch
from neighbouring_module import WIDTH

def band(b, h, i, j):  # ±WIDTH
    return (i - j).abs() <= WIDTH * h + b

def lower(score, b, h, i, j):
    return torch.where(i >= j, score, -torch.inf)

def branching(b, h, i, j):
    return i > j or i == 0

if __name__ == "__main__":
    raise SystemExit("this part is not for the command")
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbouring_module.py").write_text("WIDTH = 1")
    (tmp_path / "mods.py").write_bytes(SOURCE.encode())
    (tmp_path / "windows.py").write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "broken.py").write_text("def f(:")


def _drawn(capsys, *arguments):
    assert main(["mask", *arguments]) == 0
    *rows, _, summary = capsys.readouterr().out.splitlines()
    return " ".join(row[1::2].translate(str.maketrans("·░█", "012")) for row in rows), summary


def _pixels(png):
    """The palette indices, after a check of every chunk."""
    assert png[:8] == b"\x89PNG\r\n\x1a\n"
    chunks, at = {}, 8
    while at < len(png):
        end = at + 8 + int.from_bytes(png[at : at + 4], "big")
        assert zlib.crc32(png[at + 4 : end]) == int.from_bytes(png[end : end + 4], "big")
        chunks[png[at + 4 : at + 8]], at = png[at + 8 : end], end + 4
    assert list(chunks) == [b"IHDR", b"PLTE", b"IDAT", b"IEND"]
    width, height = struct.unpack(">II", chunks[b"IHDR"][:8])
    return torch.tensor(list(zlib.decompress(chunks[b"IDAT"]))).view(height, width + 1)[:, 1:]


@pytest.mark.parametrize(
    ("arguments", "picture"),
    [
        ("causal", "2000 2200 2220 2222"),
        ("causal --keys 5", "22000 22200 22220 22222"),
        ("sliding-window:2", "2000 2200 0220 0022"),
        ("window:0,1", "2200 0220 0022 0002"),
        ("documents:1,2", "2000 0220 0220 0002"),
        ("prefix:3", "2220 2220 2220 2222"),
        ("padding:3", "2220 2220 2220 2220"),
        ("chunked:2", "2000 2200 0020 0022"),
        ("causal documents:3", "2000 2200 2220 0002"),
        ("mods.py:band", "2000 0200 0020 0002"),
        ("windows.py:band --head 1 --batch 1", "2220 2222 2222 0222"),
        ("mods.py:lower padding:2", "2000 2200 2200 2200"),
    ],
)
def test_pictures(capsys, arguments, picture):
    assert _drawn(capsys, *arguments.split(), "--length=4")[0] == picture


@pytest.mark.parametrize("name", mask.BUILT_INS)
def test_a_bare_name_shows_some_pairs_and_hides_others(capsys, name):
    assert {"0", "2"} <= set(_drawn(capsys, name)[0])


def test_sparsity_and_partial_cells(capsys):
    picture, summary = _drawn(capsys, "causal")
    assert picture.split() == ["2" * n + "1" + "0" * (31 - n) for n in range(32)]
    assert summary == "sparsity 43.8% in blocks of 128 x 128: 28 hidden, 8 partial, 28 full"


def test_a_terminal_without_unicode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["mask", "causal", "--length=2"]) == 0
    assert sys.stdout.buffer.getvalue().startswith(b"## .\n####\n")


def test_png(capsys, tmp_path):
    assert main(["mask", "causal", "--length=512", "--block-size=256", "--png=out.png"]) == 0
    assert "sparsity 25.0%" in capsys.readouterr().out
    assert torch.equal(_pixels((tmp_path / "out.png").read_bytes())[4:-4, 4:-4], torch.full((512, 512), 2).tril())


def test_notebook_picture(device):
    pixels = _pixels(create_block_mask(lambda b, h, i, j: i + 128 * h >= j, 1, 2, 256, 256, device)._repr_png_())
    assert pixels[100::256, 100::256].tolist() == [[1, 0, 2, 1], [2, 1, 2, 2]]
    diagonal = create_block_mask(lambda b, h, i, j: i == j, 1, 1, 2048, 2048, device, 1)
    assert torch.equal(_pixels(diagonal._repr_png_())[4:-4, 4:-4], torch.eye(512, dtype=torch.int64))
    assert create_block_mask(causal, 1, 1, 0, 8, device)._repr_png_() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("casual", "nor one of causal, sliding_window[:SIZE]"),
        ("mods.py", "neither FILE.py:FUNCTION"),
        ("causal:3", "write causal, not causal:3"),
        ("chunked:wide", "write chunked:SIZE"),
        ("missing.py:f", "missing.py"),
        ("broken.py:f", "line 1"),
        ("mods.py:WIDTH", "no function named 'WIDTH'"),
        ("mods.py:branching", "torch.where"),
        ("causal --length 0", "at least 1"),
        ("causal --png no/such/folder.png", "folder.png"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["mask", *arguments.split()])
    assert message in capsys.readouterr().err
