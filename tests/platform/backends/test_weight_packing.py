"""The memory that the C back end maps for weights and KV caches."""

import os
import subprocess
import sys

from outrider.platform.backends.cpu.weight_packing import mmap_zeros


def test_untouched_caches_larger_than_memory_do_not_stop_a_fork():
    """Ray starts its processes by forking, which Linux refuses if one reserved mapping is larger than memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    caches = [mmap_zeros(memory // 4 & -(2 << 20)) for _ in range(16)]  # neighbours merge into one mapping
    assert subprocess.run([sys.executable, "-c", ""], preexec_fn=lambda: None).returncode == 0  # a fork, not a vfork
    assert not caches[-1][:4096].any()
