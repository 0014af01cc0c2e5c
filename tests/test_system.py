"""What differs between systems, as far as any system can check it."""

import ast
import ctypes
from pathlib import Path

import pytest

import forerun
from forerun._system import apple_cores, windows_cores

PACKAGE = Path(forerun.__file__).parent
MODULES = {"_winapi", "ctypes", "fcntl", "grp", "msvcrt", "platform", "pty", "pwd", "resource"}
MODULES |= {"select", "shlex", "termios", "tty", "winreg"}
NAMES = {"sys.platform", "os.name", "os.uname", "os.pread", "os.readv", "os.geteuid", "os.fchmod"}
NAMES |= {"os.sysconf", "os.register_at_fork", "os.O_NOFOLLOW", "signal.SIGHUP", "mmap.MAP_PRIVATE"}


def test_only_one_module_knows_the_system():
    found = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names=names):
                    used = {alias.name for alias in names}
                case ast.ImportFrom(module=module, names=names):
                    used = {module, *(f"{module}.{alias.name}" for alias in names)}
                case ast.Attribute(value=ast.Name(id=module), attr=name):
                    used = {f"{module}.{name}"}
                case _:
                    continue
            found |= {(path.name, name) for name in used & (MODULES | NAMES)}
    assert {file for file, _ in found} == {"_system.py"}, found


class Core(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for a core, field by field as in winnt.h."""

    _fields_ = (
        ("Relationship", ctypes.c_uint32),
        ("Size", ctypes.c_uint32),
        ("Flags", ctypes.c_uint8),
        ("EfficiencyClass", ctypes.c_uint8),
        ("Reserved", ctypes.c_uint8 * 20),
        ("GroupCount", ctypes.c_uint16),
        ("Mask", ctypes.c_uint64),
        ("Group", ctypes.c_uint16),
    )


def cores(count, *, threads, rank=0, first=0, group=0):
    masks = ((2**threads - 1) << first + threads * number for number in range(count))
    fields = {"Size": ctypes.sizeof(Core), "EfficiencyClass": rank, "GroupCount": 1, "Group": group}
    return b"".join(bytes(Core(Mask=mask, **fields)) for mask in masks)


HYBRID = cores(6, threads=2, rank=1) + cores(8, threads=1, first=12)
TWO_GROUPS = cores(32, threads=2) + cores(32, threads=2, group=1)


@pytest.mark.parametrize(
    ("records", "mask", "alike", "expected"),
    [
        (cores(8, threads=2), None, False, 8),
        (cores(8, threads=2), 0b1011, False, 2),
        (HYBRID, None, False, 6),
        (HYBRID, 0b111 << 12, False, 3),
        (HYBRID, None, True, 14),
        (TWO_GROUPS, None, False, 64),
        (TWO_GROUPS, 0b1111, False, 2),
    ],
    ids=range(7),
)
def test_cores_on_windows(records, mask, alike, expected):
    assert windows_cores(records, mask, alike=alike) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [({"Performance": 4, "Efficiency": 6}, 4), ({"Super": 6, "Performance": 12}, 18), ({}, 8)],
)
def test_cores_on_a_mac(levels, expected):
    values = {"hw.physicalcpu": 8, "hw.nperflevels": len(levels)}
    for number, (name, count) in enumerate(levels.items()):
        values |= {f"hw.perflevel{number}.name": name, f"hw.perflevel{number}.physicalcpu": count}

    def sysctl(name):
        value = values.get(name, 0)
        return value.encode() + b"\0" if isinstance(value, str) else value.to_bytes(4, "little")

    assert apple_cores(sysctl) == expected
