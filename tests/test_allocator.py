"""What glibc keeps of freed memory while a network trains."""

import platform
import subprocess
import sys

import pytest

SCRIPT = """
import sys, numpy, psutil
from hopmill.allocator import reusing_freed_memory

def resident():
    return psutil.Process().memory_info().rss // 10**6

before = resident()
with reusing_freed_memory(has_fixed_sizes=sys.argv[1] == "True"):
    with reusing_freed_memory():
        pass
    numpy.ones(100 * 10**6, "uint8")
    print(resident() - before)
print(resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize("has_fixed_sizes", [True, False])
def test_a_large_block_is_kept_only_while_it_will_be_used_again(has_fixed_sizes):
    said = subprocess.check_output([sys.executable, "-c", SCRIPT, str(has_fixed_sizes)])
    during, after = map(int, said.split())
    assert (during > 90, after < 10) == (has_fixed_sizes, True)
