"""The safetensors layout of quantised tensors."""

import json
import os
import struct
import zlib

import pytest
import torch

import tilewright as tw
from quant_reference import FORMATS, numbers, random_quantized, same

safetensors_torch = pytest.importorskip("safetensors.torch")

# A file of version 1, which every later release must read as it does now.
DESCRIPTION = '{"quantized":{"w":{"block":[1,16],"codes":"int4"}},"version":1}'
TENSORS = (
    '"w.row_scales":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},'
    '"w.offsets":{"dtype":"BF16","shape":[1,1],"data_offsets":[4,6]},'
    '"w.scales":{"dtype":"BF16","shape":[1,1],"data_offsets":[6,8]},'
    '"w.codes":{"dtype":"U8","shape":[1,8],"data_offsets":[8,16]}'
)
DATA = bytes.fromhex("00004040 803f 003f 1032547698badcfe")
NUMBERS = [(code * 0.5 + 1) * 3 for code in [*range(8), *range(-8, 0)]]


def file_bytes(description=DESCRIPTION, tensors=TENSORS):
    header = f'{{"__metadata__":{{"tilewright":{json.dumps(description)}}},{tensors}}}'.encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header + DATA


def test_version_1_is_read_and_version_2_is_written_byte_for_byte(tmp_path):
    (tmp_path / "old").write_bytes(file_bytes())
    loaded = tw.load_quantized(tmp_path / "old")
    assert loaded["w"].dequantize(torch.float32).tolist() == [NUMBERS]
    tw.save_quantized(loaded, tmp_path / "new")
    checked_bytes = {
        "w": b'{"block":[1,16],"codes":"int4"}',
        "w.codes": b'["w.codes","uint8",1,8]' + DATA[8:],
        "w.offsets": b'["w.offsets","bfloat16",1,1]' + DATA[4:6],
        "w.row_scales": b'["w.row_scales","float32",1]' + DATA[:4],
        "w.scales": b'["w.scales","bfloat16",1,1]' + DATA[6:8],
    }
    checksums = {name: zlib.crc32(data) for name, data in checked_bytes.items()}
    header = {"crc32": checksums} | json.loads(DESCRIPTION) | {"version": 2}
    assert (tmp_path / "new").read_bytes() == file_bytes(json.dumps(header, separators=(",", ":")))


def test_every_format_comes_back(tmp_path, device):
    tensors = {format: random_quantized(device, format, 2, 5, 160) for format in FORMATS}
    tensors["fnuz"] = random_quantized(device, "fp8-row", 5, 160, fp8=torch.float8_e4m3fnuz)
    tensors["part of a stack"] = tensors["int4"][1]
    tensors["plain"] = tensors["tied"] = torch.randn(3, 4, device=device).T
    tensors["four dimensions"] = random_quantized(device, "nvfp4", 2, 3, 5, 32)
    tensors["no rows"] = random_quantized(device, "int8", 0, 32)
    tensors["scalar"], tensors["empty"] = torch.tensor(True, device=device), torch.ones(0, 2, device=device)
    path = tmp_path / "grüße 1.safetensors"
    tw.save_quantized(tensors, path)
    loaded = tw.load_quantized(path, device)
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert type(loaded[name]) is type(tensor) and loaded[name].device == tensor.device
        assert same(numbers(loaded[name]), numbers(tensor))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (file_bytes(DESCRIPTION.replace('"version":1', '"version":3')), "layout version 3"),
        (file_bytes(DESCRIPTION.replace('"version":1', '"version":2')), "metadata .* is damaged"),
        (file_bytes(DESCRIPTION.replace("[1,16]", "[1,8]")), "'w' .* must have shape"),
        (file_bytes(tensors=TENSORS.replace("w.scales", "v.scales")), "need scales"),
        (file_bytes().replace(b"tilewright", b"tilewrighu"), "parts of 'w', but no 'tilewright' metadata"),
        (file_bytes(DESCRIPTION[:-1]), "metadata .* is damaged"),
        (file_bytes(DESCRIPTION.replace("int4", "int3")), "'w' .* is damaged"),
        (file_bytes(DESCRIPTION.replace("[1,16]", "[1]")), "'w' .* is damaged"),
        (file_bytes(tensors=TENSORS.replace("w.codes", "v.codes")), "w.codes"),
        (file_bytes()[:-1], "not a whole safetensors file"),
        (b"", "not a whole safetensors file"),
    ],
    ids=range(11),
)
def test_damage_is_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tw.load_quantized(tmp_path / "file")


def test_a_name_that_a_part_needs_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'w\.offsets' is needed"):
        tw.save_quantized({"w": random_quantized("cpu", "int8", 2, 8), "w.offsets": torch.ones(1)}, tmp_path / "file")
    assert not (tmp_path / "file").exists()


def test_no_bit_flip_changes_what_is_loaded(tmp_path):
    tensors, path = {"w": random_quantized("cpu", "int4", 2, 32), "b": torch.randn(2)}, tmp_path / "file"
    tw.save_quantized(tensors, path)
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :])
        try:
            loaded = tw.load_quantized(path)
        except ValueError:
            continue
        assert loaded.keys() == tensors.keys() and all(same(numbers(loaded[n]), numbers(tensors[n])) for n in tensors)


@pytest.mark.parametrize("key", ["w.offsets", "b"])
def test_a_missing_tensor_is_named(tmp_path, key):
    path = tmp_path / "file"
    tw.save_quantized({"w": random_quantized("cpu", "int4", 2, 32), "b": torch.randn(2)}, path)
    with safetensors_torch.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor for name, tensor in safetensors_torch.load(path.read_bytes()).items() if name != key}
    safetensors_torch.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=f"'{key}' is missing"):
        tw.load_quantized(path)


def test_a_renamed_part_is_detected(tmp_path):
    tw.save_quantized({"w": random_quantized("cpu", "int4", 2, 32)}, path := tmp_path / "file")
    path.write_bytes(path.read_bytes().replace(b"w.offsets", b"w.offsetr"))
    with pytest.raises(ValueError, match="has CRC-32"):
        tw.load_quantized(path)


def test_loaded_tensors_do_not_follow_the_file(tmp_path):
    (path := tmp_path / "file").write_bytes(file_bytes())
    loaded = tw.load_quantized(path)
    path.write_bytes(bytes(len(file_bytes())))
    assert loaded["w"].dequantize(torch.float32).tolist() == [NUMBERS]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def write_partially(tensors, path, metadata):
        path.write_bytes(b"partial")
        raise OSError("No space left on device")

    (path := tmp_path / "file").write_bytes(file_bytes())
    weight = random_quantized("cpu", "int4", 2, 32)
    with pytest.raises(ValueError, match="parts of 'w' do not agree"):
        tw.save_quantized({"w": tw.Quantized(weight.codes, weight.scales[:1], packing="int4")}, path)
    monkeypatch.setattr(safetensors_torch, "save_file", write_partially)
    with pytest.raises(OSError, match="No space"):
        tw.save_quantized({"w": weight}, path)
    assert path.read_bytes() == file_bytes() and list(tmp_path.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(tmp_path):
    path, link, fifo = tmp_path / "file", tmp_path / "link", tmp_path / "fifo"
    path.touch()
    tw.save_quantized({}, tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == path.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    tw.save_quantized({"b": torch.ones(1)}, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and tw.load_quantized(path)["b"] == 1
    os.mkfifo(fifo)
    with pytest.raises(ValueError, match="not a regular file"):
        tw.save_quantized({}, fifo)
