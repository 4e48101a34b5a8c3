"""Reads many byte ranges in one system call.

A thread that reads them one by one must win the GIL back after each, so it cannot overlap with
other Python threads. Linux's io_submit copies them all while the GIL is free.
"""

import ctypes
import os
import platform
import threading

import numpy as np

MAX_RANGES = 128
_SYSTEM_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}
# Linux refuses call -1, so on other processors every range is read by pread.
_SETUP, _SUBMIT, _GET_EVENTS = _SYSTEM_CALLS.get(platform.machine(), (-1, -1, -1))
# struct iocb and struct io_event of <linux/aio_abi.h>, in 64-bit words.
_TAG, _FLAGS, _DESCRIPTOR, _ADDRESS, _LENGTH, _OFFSET, _REQUEST_WORDS = 0, 1, 2, 3, 4, 5, 8
_RESULT, _EVENT_WORDS = 2, 4
_RWF_NOWAIT = 8  # of <linux/fs.h>; portable builds of Python lack os.RWF_NOWAIT

_libc = ctypes.CDLL(None)
_local = threading.local()


def read_ranges(ranges: list[tuple[int, int, int]]) -> list[memoryview]:
    """The bytes at each (descriptor, offset, length), or fewer where a file ends early."""
    descriptors, offsets, lengths = np.array(ranges, np.int64).T
    ends = lengths.cumsum()
    buffer = np.empty(ends[-1], np.uint8)
    whole = buffer.data
    parts = [whole[a:b] for a, b in zip((ends - lengths).tolist(), ends.tolist(), strict=True)]
    copied = _copy_cached(descriptors, offsets, lengths, buffer.ctypes.data + ends - lengths)
    missed = np.flatnonzero(copied != lengths).tolist()
    for index in missed:  # all announced before the first, so that the disk works in parallel
        descriptor, offset, length = ranges[index]
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
    for index in missed:
        descriptor, offset, length = ranges[index]
        parts[index] = memoryview(os.pread(descriptor, length, offset))
    return parts


def _copy_cached(
    descriptors: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, addresses: np.ndarray
) -> np.ndarray:
    """How many bytes of each range the page cache gave at once. A refusal just gives none."""
    count = len(lengths)
    requests = np.zeros((count, _REQUEST_WORDS), np.int64)
    requests[:, _TAG], requests[:, _FLAGS] = np.arange(count), _RWF_NOWAIT << 32
    requests[:, _DESCRIPTOR], requests[:, _ADDRESS] = descriptors << 32, addresses
    requests[:, _LENGTH], requests[:, _OFFSET] = lengths, offsets
    pointers = requests.ctypes.data + requests.strides[0] * np.arange(count)
    events, copied = np.zeros((count, _EVENT_WORDS), np.int64), np.zeros(count, np.int64)
    if not hasattr(_local, "context"):
        _local.context = ctypes.c_long()
        _call(_SETUP, MAX_RANGES, ctypes.addressof(_local.context))
    context = _local.context.value
    pending = _call(_SUBMIT, context, count, pointers.ctypes.data)
    while pending > 0:
        done = max(_call(_GET_EVENTS, context, pending, pending, events.ctypes.data, 0), 0)
        copied[events[:done, _TAG]] = events[:done, _RESULT]
        pending -= done
    return copied


def _call(*arguments: int) -> int:
    return _libc.syscall(*map(ctypes.c_long, arguments))
