"""The memory and the cores that this process is allowed: machine, cgroup, SLURM and affinity."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

PROC = Path("/proc/self")


def memory_limit_bytes() -> int:
    """The most that this process could use before it is killed."""
    limits = [psutil.virtual_memory().total]
    for group in _cgroups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    # SLURM counts in MiB, and writes 0 for "the whole node".
    limits.append(_slurm("SLURM_MEM_PER_NODE") << 20)
    limits.append(_slurm("SLURM_MEM_PER_CPU") * (_slurm("SLURM_CPUS_ON_NODE") or 1) << 20)
    return min(limit for limit in limits if limit > 0)


def available_memory_bytes() -> int:
    return min(memory_limit_bytes(), psutil.virtual_memory().available)


def core_limit() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        for quota_and_period in (_numbers(group / "cpu.max"), version_1):
            if len(quota_and_period) == 2:
                limits.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    limits.append(_slurm("SLURM_CPUS_PER_TASK") or _slurm("SLURM_CPUS_ON_NODE"))
    return min(limit for limit in limits if limit > 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, v1 and v2, and of their parents."""
    if not (PROC / "cgroup").exists():
        return
    memberships = [line.split(":", 2) for line in (PROC / "cgroup").read_text().splitlines()]
    for line in (PROC / "mountinfo").read_text().splitlines():
        fields = line.split()
        mounted, mount_point = fields[3], Path(fields[4])
        file_system, options = fields[fields.index("-") + 1], fields[-1].split(",")
        for _, controllers, group in memberships:
            is_version_1 = controller in options and controller in controllers.split(",")
            if file_system == ("cgroup" if is_version_1 else "cgroup2" if not controllers else ""):
                # A container's mount starts at its own group, not at the top of the tree.
                inside = Path(group).is_relative_to(mounted)
                below = Path(group).relative_to(mounted) if inside else Path()
                yield from (mount_point / part for part in (below, *below.parents))


def _numbers(path: Path) -> list[int]:
    """The file's whole numbers. "No limit" is written `max` or `-1`, and so gives none."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []


def _slurm(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else 0
