"""float32 calls on CUDA tensors follow PyTorch's setting for CUDA, whatever the CPU's is."""

import types

import pytest
import torch

from tilewright import _arguments


@pytest.mark.usefixtures("restore_fp32_precision")
@pytest.mark.parametrize("cpu_precision", ["none", "bf16", "tf32"])
@pytest.mark.parametrize("cuda_precision", ["none", "ieee", "tf32"])
def test_only_the_cuda_setting_selects_tf32(cpu_precision, cuda_precision):
    torch.backends.mkldnn.matmul.fp32_precision = cpu_precision
    torch.backends.cuda.matmul.fp32_precision = cuda_precision
    tensor = types.SimpleNamespace(is_cpu=False, device=torch.device("cuda"), dtype=torch.float32)
    expected = _arguments.FRAMEWORK_TF32 if cuda_precision == "tf32" else 0
    assert _arguments.precision_flags(tensor, None) == expected
