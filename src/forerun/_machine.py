"""How many cores and how much memory this process can really use."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from forerun._system import ask_glibc, fast_cores, free_percent, physical_memory

_ROOT = Path("/")
_M_ARENA_MAX = -8


def usable_cores(root: Path = _ROOT) -> int:
    """Physical performance cores, within the affinity mask and the cgroup's or the job's quota."""
    cores = fast_cores(lambda allowed: _physical_cores(root, allowed))
    # Rounded down: a thread beyond the quota gets the whole group throttled.
    return max(1, min([cores, *(int(quota) for quota in _cpu_quotas(root))]))


def usable_memory(root: Path = _ROOT) -> int:
    """Bytes of physical memory, within the cgroup's or the job's limit."""
    limits = [physical_memory()]
    for group in _cgroups(root, "memory"):
        texts = _read(group / "memory.max"), _read(group / "memory.limit_in_bytes")
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def available_memory() -> int:
    """What an Apple GPU can have of it now."""
    return usable_memory() * free_percent() // 100


def release_freed_memory() -> None:
    """glibc keeps much of what is freed until it is told not to."""
    ask_glibc("malloc_trim", 0)


def share_one_heap() -> None:
    """Or glibc gives each thread a heap, whose freed end it keeps. Call it before threads start."""
    ask_glibc("mallopt", _M_ARENA_MAX, 1)


def _physical_cores(root: Path, allowed: set[int]) -> int:
    def attribute(cpu: int, name: str) -> str:
        return _read(root / f"sys/devices/system/cpu/cpu{cpu}" / name)

    # Intel lists its efficiency cores; on Arm they have a much lower capacity.
    fast = allowed - _cpu_list(_read(root / "sys/devices/cpu_atom/cpus")) or allowed
    capacity = {cpu: int(attribute(cpu, "cpu_capacity") or 1) for cpu in fast}
    fast = {cpu for cpu in fast if capacity[cpu] * 2 > max(capacity.values())} or fast
    return len({attribute(cpu, "topology/thread_siblings_list") or str(cpu) for cpu in fast})


def _cpu_list(text: str) -> set[int]:
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, whose limits all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(name.lstrip("/"))
            yield from (mount / group for group in (path, *path.parents))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
