"""What this process may use of its machine: a container's limits where there are some, else the host's."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import socket
import tempfile
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def cpus() -> list[int]:
    """The processors that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def default_threads(cgroup: Path = _CGROUP) -> int:
    """One compute thread per physical core, within the CPU quota."""
    threads = min(len(cpus()), psutil.cpu_count(logical=False) or len(cpus()))
    quota = _words(cgroup / "cpu.max") or [
        word for name in ("quota", "period") for word in _words(cgroup / "cpu" / f"cpu.cfs_{name}_us")
    ]
    if len(quota) == 2 and quota[0].isdigit():
        threads = min(threads, math.ceil(int(quota[0]) / int(quota[1])))
    return max(threads, 1)


def memory_bytes(cgroup: Path = _CGROUP) -> int:
    limits = _words(cgroup / "memory.max") + _words(cgroup / "memory" / "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def has_temporary_disk() -> bool:
    """Whether temporary files can be written, and do not take memory."""
    try:
        folder = Path(tempfile.gettempdir()).resolve()
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    except OSError:
        return False
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "") not in ("tmpfs", "ramfs")


def host_id() -> str:
    """The same for all processes under one kernel, whichever containers they are in."""
    return "".join(_words(Path("/proc/sys/kernel/random/boot_id"))) or socket.gethostname()


def is_arm() -> bool:
    return platform.machine().lower().startswith(("arm", "aarch"))


@functools.cache
def cpu_flags() -> frozenset[str]:
    """The CPU's features by Linux's names, among other words. Other systems give none."""
    return frozenset(_words(Path("/proc/cpuinfo")))


def has_sve() -> bool:
    return "sve" in cpu_flags()


def has_fast_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 in hardware. Emulated, it is several times slower than float32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpu_flags())


def forbid_spinning() -> None:
    """Makes idle OpenMP threads sleep. Call it before torch is imported.

    Services share cores, and a pool that spins while it waits takes them from the one that has work.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("KMP_BLOCKTIME", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def give_way(niceness: int) -> None:
    """Lowers the priority of all threads of this process, and of those that they start."""
    # Only on Linux has each thread its own priority. Elsewhere a thread's id may be that of another process.
    for task in [thread.id for thread in psutil.Process().threads()] if psutil.LINUX else [os.getpid()]:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, task, max(niceness, os.getpriority(os.PRIO_PROCESS, task)))
    if os.getsid(0) == os.getpid():  # Linux may share cores out between sessions first, as `serve` starts one each
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(niceness))


def return_large_buffers(least_bytes: int = 1 << 20) -> None:
    """Makes glibc give large buffers back when they are freed. It would keep those of the largest request for good."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, least_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * least_bytes)
