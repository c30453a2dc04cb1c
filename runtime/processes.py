"""Sets up this process, and starts child processes that never outlive it."""

import ctypes
import math
import multiprocessing
import os
import platform
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

from ..config import Refusal

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
INTERRUPTED = threading.Event()
ENVIRONMENT = {
    # Let idle threads sleep soon. If they spin, they take the cores from other nodes on this machine.
    "GOMP_SPINCOUNT": "2000",
    "KMP_BLOCKTIME": "0",
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",  # Apple's GPUs lack some 3D operations
    "GRPC_VERBOSITY": "NONE",  # silence gRPC's log, since we report failed calls ourselves
    "GRPC_DNS_RESOLVER": "native",  # gRPC's own resolver does not know names such as hub.local
    "GRPC_ENABLE_FORK_SUPPORT": "0",
}


def tune() -> None:
    """Set the environment variables, and tune malloc. Call this before torch or gRPC is imported."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Plots are only saved to files. A notebook passes its own matplotlib back end to the commands that
    # it starts, and that back end may not be installed here.
    os.environ["MPLBACKEND"] = "agg"
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each freed large tensor's memory to the OS, which slows every step.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX: take large blocks from the heap too
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD: keep up to 2 GiB of freed memory
        mallopt(-8, 1)  # M_ARENA_MAX: all threads share one heap


def interrupt(*_: object) -> None:
    """Handles Ctrl-C and SIGTERM. It leaves a mark, since PyAV swallows what is raised while it reads."""
    INTERRUPTED.set()
    raise KeyboardInterrupt


def raise_if_interrupted() -> None:
    if INTERRUPTED.is_set():
        raise KeyboardInterrupt


def is_out_of_memory(error: Exception) -> bool:
    """torch raises several types for this, depending on the device, so the text must tell."""
    return bool(re.search("MemoryError|out of memory|allocate memory", repr(error)))


def cgroup_limits(*files: str) -> list[list[int]]:
    """The numbers in these files, which a container or Slurm sets on our cgroup or on its parents."""
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder, file in product((group, *group.parents), map(Path, files)):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = (CGROUP_ROOT / file.parent / folder / file.name).read_text()
                limits.append([int(word) for word in text.split()])
    return limits


def cores() -> int:
    """The number of cores that this job was given. On a cluster, the machine has more."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = [math.ceil(quota / period) for quota, period in cgroup_limits("cpu.max")]
    return min(allowed, int(os.environ.get("SLURM_CPUS_PER_TASK") or allowed), *quotas)


def training_context() -> Any:
    """A multiprocessing context for child processes that train. Forking while gRPC runs would crash."""
    # A fork server needs a socket in the temporary folder, and a socket's path has at most 107 bytes.
    # So use spawn if that folder's path is long.
    if sys.platform != "linux" or len(tempfile.gettempdirb()) > 70:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # slow, so imported only once
    return context


@contextmanager
def pool(size: int) -> Iterator[ProcessPoolExecutor]:
    """Worker processes, which are killed if the block ends with an error."""
    earlier_children = set(multiprocessing.active_children())
    workers = ProcessPoolExecutor(
        size, mp_context=multiprocessing.get_context("spawn"), initializer=follow_parent
    )
    try:
        yield workers
    except BrokenProcessPool:
        raise Refusal(
            "a decoding process was killed, perhaps because memory ran out: run this again"
        ) from None
    except BaseException:
        for worker in set(multiprocessing.active_children()) - earlier_children:
            worker.kill()
        raise
    finally:
        workers.shutdown(cancel_futures=True)


def follow_parent() -> None:
    """Make this child process ignore Ctrl-C, and exit as soon as its parent ends, for whatever reason."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
