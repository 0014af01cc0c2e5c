"""All that differs between Linux, macOS and Windows. No other module asks which one this is."""

import contextlib
import errno
import functools
import io
import mmap
import os
import queue
import re
import signal
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio
    import socket

_T = TypeVar("_T")

if sys.platform == "win32":
    import ctypes
    import msvcrt

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = ctypes.c_void_p
    _THIS_PROCESS = _NO_HANDLE = ctypes.c_void_p(-1)
    _buffer = ctypes.create_string_buffer

    def _handle(descriptor: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))

    def _job(kind: int, layout: str) -> tuple[int, ...]:
        """A record about this process's job object. Zeros if it is in none."""
        record = _buffer(struct.calcsize(layout))
        _kernel.QueryInformationJobObject(None, kind, record, len(record), None)
        return struct.unpack(layout, record)

    def _console_mode(file: IO[Any]) -> int | None:
        mode = _buffer(4)
        is_console = _kernel.GetConsoleMode(_handle(file.fileno()), mode)
        return int.from_bytes(mode, "little") if is_console else None

    def _bytes_in_pipe(descriptor: int) -> int | None:
        """None if it has ended, or is no pipe."""
        count = _buffer(4)
        is_open = _kernel.PeekNamedPipe(_handle(descriptor), None, 0, None, count, None)
        return int.from_bytes(count, "little") if is_open else None

    # Nobody else may read the bytes that a lock covers, so ours is far beyond any file's end.
    _LOCKED_BYTE = struct.pack("<16xQ8x", 1 << 62)  # an OVERLAPPED
    _LOCK_VIOLATION = 33
else:
    import fcntl

# Cores, memory and GPUs


def fast_cores(among: Callable[[set[int]], int]) -> int:
    """Physical performance cores that this process may use. On Linux, `among` counts them."""
    if sys.platform == "win32":
        own, everyone = ctypes.c_uint64(), ctypes.c_uint64()
        _kernel.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(own), ctypes.byref(everyone))
        size = ctypes.c_uint32()
        _kernel.GetLogicalProcessorInformationEx(0, None, ctypes.byref(size))
        _kernel.GetLogicalProcessorInformationEx(0, data := _buffer(size.value), ctypes.byref(size))
        mask = own.value if own.value != everyone.value else None
        # AMD's compact cores are the others at a lower clock, though Windows ranks them lower.
        alike = "AuthenticAMD" in os.environ.get("PROCESSOR_IDENTIFIER", "")
        cores = windows_cores(data.raw, mask, alike=alike)
        flags, rate = _job(15, "<II")  # in 10,000ths of all processors
        if flags & 0x1 and flags & 0x14:  # enabled, as a hard cap or as a range
            share = (rate >> 16 if flags & 0x10 else rate) / 10_000
            return min(cores, int(share * (os.cpu_count() or 1)))
        return cores
    elif sys.platform == "darwin":  # noqa: RET505 - mypy needs the chain
        return apple_cores(_sysctl)
    else:
        return among(os.sched_getaffinity(0))


def windows_cores(records: bytes, mask: int | None, *, alike: bool) -> int:
    """From a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core. A mask is of one group."""
    classes, at = [], 0
    while at < len(records):
        size, speed, threads, group = struct.unpack_from("<4xIxB22xQH", records, at)
        if mask is None or (group == 0 and threads & mask):
            classes.append(speed)
        at += size
    return len(classes) if alike else classes.count(max(classes, default=0))


def apple_cores(sysctl: Callable[[str], bytes]) -> int:
    """The first level is the fastest. Some chips have "Super" and "Performance" cores."""

    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), "little")

    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))]
    fast = (level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency"))
    return sum(number(f"{level}.physicalcpu") for level in fast) or number("hw.physicalcpu")


def _sysctl(name: str) -> bytes:
    """Zeros for an unknown name."""
    import ctypes

    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, 0)
    return value.raw


def physical_memory() -> int:
    """In bytes. On Windows, within the limits of the process's job object."""
    if sys.platform == "win32":
        _kernel.GlobalMemoryStatusEx(status := _buffer(struct.pack("<I", 64), 64))
        flags, of_process, of_job = _job(9, "<16xI92xQQ16x")
        limits = [of_process] * bool(flags & 0x100) + [of_job] * bool(flags & 0x200)
        return min([int.from_bytes(status.raw[8:16], "little"), *limits])
    else:  # noqa: RET505
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_percent() -> int:
    """What other programs leave of the memory that an Apple GPU shares. Elsewhere, 100."""
    level = _sysctl("kern.memorystatus_level") if sys.platform == "darwin" else b""
    return int.from_bytes(level, "little") or 100


def ask_glibc(name: str, *arguments: int) -> None:
    """Does nothing with any other C library."""
    if sys.platform == "linux":
        import ctypes

        if function := getattr(ctypes.CDLL(None), name, None):
            function(*arguments)


def has_nvidia_driver() -> bool:
    if sys.platform == "win32":
        return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32/nvcuda.dll").exists()
    return any(map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")))


def has_apple_gpu() -> bool:
    return sys.platform == "darwin" and os.uname().machine == "arm64"


def private_memory(size: int) -> mmap.mmap:
    """Zeros, which take memory only once they are written."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    else:  # noqa: RET505
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def advise(memory: mmap.mmap, advice: str) -> None:
    """`advice` is a name such as MADV_RANDOM. A system that does not know it does without."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError, AttributeError):
            memory.madvise(getattr(mmap, advice))


def possible_stack(size: int) -> int:
    """The nearest that a thread can have, in bytes. Windows' Python refuses 256 MiB."""
    return min(size, 255 << 20) if sys.platform == "win32" else size


def after_fork(in_child: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


# Files and locks

if sys.platform == "win32":
    BINARY = os.O_BINARY  # for os.open, or line ends are translated
    NO_LINK_OR_WAIT = 0  # only administrators make links, and no pipe lies in a folder
else:
    BINARY, NO_LINK_OR_WAIT = 0, os.O_NOFOLLOW | os.O_NONBLOCK


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """The file stays readable. The lock lasts until it is closed and unmapped, however that comes.

    Raises OSError on a file system that has no locks.
    """
    if sys.platform == "win32":
        flags = 1 if shared else 3  # fail at once; exclusive
        if _kernel.LockFileEx(_handle(descriptor), flags, 0, 1, 0, _buffer(_LOCKED_BYTE)):
            return True
        if (error := ctypes.get_last_error()) != _LOCK_VIOLATION:
            raise ctypes.WinError(error)
    else:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
    return False


def lock(descriptor: int, *, shared: bool = False) -> None:
    """Waits for it. On Windows, Ctrl-C would not end a wait inside the system."""
    while not try_lock(descriptor, shared=shared):
        time.sleep(0.01)


@contextlib.contextmanager
def lockable(folder: Path) -> Iterator[int]:
    """A descriptor whose lock stands for the folder, and is released at the end."""
    if sys.platform == "win32":
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT)
    else:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        if sys.platform == "win32":  # which may take its time over a closed file's locks
            _kernel.UnlockFileEx(_handle(descriptor), 0, 1, 0, _buffer(_LOCKED_BYTE))
        else:
            with contextlib.suppress(OSError):  # a forked child may have the descriptor too
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def is_in_use(error: BaseException) -> bool:
    """Windows neither replaces nor deletes a file that some process has open or mapped."""
    return getattr(error, "winerror", None) in (5, 32, 1224)


def patiently(change: Callable[..., object], *arguments: object) -> None:
    """Renames or deletes, though a reader or a virus scanner may have the file for a moment."""
    for pause in (0.001, 0.01, 0.04, 0.15, 0.3, 0.5, 1.0, None):
        try:
            change(*arguments)
            return
        except OSError as error:
            if pause is None or not is_in_use(error):
                raise
            time.sleep(pause)


def change_time(file: Path | int, status: os.stat_result) -> int:
    """Nanoseconds. Unlike the modification time, copying tools do not set it back."""
    if sys.platform == "win32":  # where st_ctime is the time of creation, in most calls
        record = _buffer(40)  # a FILE_BASIC_INFO
        if isinstance(file, int):
            _kernel.GetFileInformationByHandleEx(_handle(file), 0, record, len(record))
        else:  # for its attributes alone, shared with all, if it exists, and even if it is a folder
            opened = _kernel.CreateFileW(str(file), 0x80, 7, None, 3, 0x02000000, None)
            if opened != _NO_HANDLE.value:
                _kernel.GetFileInformationByHandleEx(ctypes.c_void_p(opened), 0, record, 40)
                _kernel.CloseHandle(ctypes.c_void_p(opened))
        ticks = int.from_bytes(record.raw[24:32], "little")  # of 100 ns since 1601; FAT has none
        return 100 * ticks - 11_644_473_600 * 10**9 if ticks else status.st_mtime_ns
    return status.st_ctime_ns


def is_own(status: os.stat_result) -> bool:
    """Windows has no owners or modes in a status. There, a user's profile is closed to others."""
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def others_may_write(status: os.stat_result) -> bool:
    return sys.platform != "win32" and bool(status.st_mode & 0o022)


def state_folder(program: str) -> Path:
    if sys.platform == "win32":
        from platformdirs.windows import Windows as Folders
    else:
        from platformdirs.unix import Unix as Folders  # ~/.local/state on macOS too

    return Folders(program, appauthor=False).user_state_path


# Signals and sockets

# Those that end a process at once, unless it handles them.
ENDING_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


def next_in(mail: "queue.SimpleQueue[_T]") -> _T:
    """Waits so that Ctrl-C gets through. Windows does not interrupt a wait for a lock."""
    while sys.platform == "win32":
        with contextlib.suppress(queue.Empty):
            return mail.get(timeout=0.1)
    return mail.get()


def allow_rebinding(listener: "socket.socket") -> None:
    """To a port whose last connections linger, as Windows does unasked.

    There the option would take a port on which another server listens.
    """
    if sys.platform != "win32":
        import socket

        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def server_loop() -> "asyncio.AbstractEventLoop | None":
    """None where the usual one will do.

    On Windows that closes the port for good if a client hangs up while it is being accepted, and
    logs a traceback for every connection that is reset. Its other loop takes only 512 sockets.
    """
    if sys.platform == "win32":
        import asyncio

        def is_hang_up(error: object) -> bool:
            # An unexpected network error, a name that is gone, a timeout, an abort, not connected.
            codes = 59, 64, 121, 1236, 10057
            return isinstance(error, ConnectionError) or getattr(error, "winerror", 0) in codes

        class Proactor(asyncio.IocpProactor):
            def accept(self, listener: "socket.socket") -> "asyncio.Future[Any]":
                return loop.create_task(next_client(functools.partial(super().accept, listener)))

        async def next_client(accept: Callable[[], "asyncio.Future[Any]"]) -> Any:
            while True:
                try:
                    return await accept()
                except OSError as error:
                    if not is_hang_up(error):
                        raise

        def report(_: object, context: dict[str, Any]) -> None:
            if not is_hang_up(context.get("exception")):
                loop.default_exception_handler(context)

        loop = asyncio.ProactorEventLoop(Proactor())
        loop.set_exception_handler(report)
        return loop
    return None


# The console, pipes and the shell


def prepare_process() -> None:
    """For a command. Pipes and files behave as on Linux, and Ctrl-Break acts as Ctrl-C.

    Python itself speaks Unicode to a console, whatever its code page.
    """
    if sys.platform == "win32":

        class Pipe(io.FileIO):
            write = noticing_broken_pipes()(io.FileIO.write)

        if sys.stdout and not sys.stdout.isatty():
            sys.stdout = io.TextIOWrapper(io.BufferedWriter(Pipe(1, "w", closefd=False)), "utf-8")
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
        signal.signal(signal.SIGBREAK, lambda *_: signal.raise_signal(signal.SIGINT))


def is_terminal(file: IO[Any] | None) -> bool:
    """To Windows' isatty, NUL is one too."""
    if file is None or not file.isatty():
        return False
    return sys.platform != "win32" or _console_mode(file) is not None


def takes_escapes(file: IO[Any]) -> bool:
    """Whether it is a terminal that follows escape sequences. A console has to be asked to."""
    if sys.platform == "win32" and is_terminal(file):
        mode = (_console_mode(file) or 0) | 0x5  # processed output, as by a virtual terminal
        return bool(_kernel.SetConsoleMode(_handle(file.fileno()), mode))
    return is_terminal(file)


@contextlib.contextmanager
def keys_held_back() -> Iterator[None]:
    """What is typed is not echoed, and waits for the next reader. A console does so unasked."""
    if sys.platform == "win32":
        yield
    else:
        import termios

        before, during = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
        during[0] &= ~termios.ICRNL  # input modes
        during[3] &= ~(termios.ECHO | termios.ICANON)  # local modes
        try:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, during)
            yield
        finally:
            with contextlib.suppress(termios.error):  # the terminal has gone
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def is_readable(descriptor: int) -> bool:
    """In place of a terminal, nohup leaves a descriptor that is not."""
    return sys.platform == "win32" or (
        fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    )


def has_bytes(descriptor: int) -> bool:
    """Whether a pipe or a file has some to read now. It may raise OSError for a device."""
    if sys.platform == "win32":
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return status.st_size > os.lseek(descriptor, 0, os.SEEK_CUR)
        return bool(_bytes_in_pipe(descriptor))
    else:  # noqa: RET505
        import termios

        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))  # the count, as an int


def would_wait(descriptor: int) -> bool:
    """Whether a read might block. At the end of the input it does not."""
    if sys.platform == "win32":  # whose select takes only sockets
        return os.isatty(descriptor) or _bytes_in_pipe(descriptor) == 0
    import select

    return not select.select([descriptor], [], [], 0)[0]


@contextlib.contextmanager
def noticing_broken_pipes() -> Iterator[None]:
    """Around a write. When the reader has gone, Windows' C library blames an argument."""
    try:
        yield
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
        raise


def with_wildcards_expanded(name: str) -> list[str]:
    """Windows' shells leave that to the program. A pattern that matches nothing stays."""
    if sys.platform == "win32" and set(name) & set("*?"):
        import glob

        return sorted(glob.glob(name.replace("[", "[[]"))) or [name]  # noqa: PTH207
    return [name]


def without_escapes(text: str) -> str:
    """A backslash escapes the next character of a typed path, unless it separates folders."""
    return text if sys.platform == "win32" else re.sub(r"\\(.)", r"\1", text)


def shell_words(text: str) -> list[str]:
    """Raises ValueError for a quote that is not closed."""
    import shlex

    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":  # only PowerShell has single quotes, and around a whole word
        words.escape, words.quotes = "", "'" if text.startswith("'") else '"'
    return list(words)


def shell_word(text: str) -> str:
    """For a command that the user is told to type."""
    if sys.platform == "win32":
        return f'"{text}"' if set(text) & set(" &()[]{}^=;!'+,`~") else text
    import shlex

    return shlex.quote(text)
