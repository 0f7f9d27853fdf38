"""Usage: check_runtime.py LIBSTDCXX LIBGCC_S

Checks that the native library runs, and raises Python exceptions, in a process whose only C++ runtime is those files.
"""

import ctypes
import re
import sys
from pathlib import Path

import torch

import tilewright as tw
from tilewright._native import LIBRARY, ops

expected_files = {Path(argument).resolve() for argument in sys.argv[1:]}
mappings = Path("/proc/self/maps").read_text()
mapped_files = {Path(name) for name in re.findall(r"/\S*/lib(?:stdc\+\+|gcc_s)\.so\S*", mappings)}
assert mapped_files == expected_files, f"mapped {mapped_files}, expected {expected_files}"
assert b"GLIBCXX_3.4.35" not in Path(sys.argv[1]).read_bytes(), f"{sys.argv[1]} is as new as GCC 16's"
assert str(LIBRARY.resolve()) in mappings, f"{LIBRARY} is not mapped"

query = torch.randn(1, 2, 33, 32, generator=torch.Generator().manual_seed(0))
expected = torch.nn.functional.scaled_dot_product_attention(query, query, query)
torch.testing.assert_close(tw.attention(query, query, query), expected)

try:
    ops.cpu_select("unknown-instruction-set")
except (ValueError, RuntimeError) as error:
    assert "unknown-instruction-set" in str(error), error
else:
    raise AssertionError("cpu_select accepted an unknown instruction set")

# std::uncaught_exceptions() is nonzero if the library and the process count exceptions separately.
uncaught_count = ctypes.CDLL(sys.argv[1])._ZSt19uncaught_exceptionsv()
assert uncaught_count == 0, f"std::uncaught_exceptions() is {uncaught_count}"
print(f"{LIBRARY} runs and raises beside {', '.join(sorted(map(str, mapped_files)))}")
