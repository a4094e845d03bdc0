"""The file locks that protect artifacts from pruning, and indexes that are being stored. Each ends with its process."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hitherto.errors import WarehouseError, create_write_error


@contextmanager
def hold_shared_lock(directory: Path) -> Iterator[None]:
    """Prevents pruning of the warehouse `directory` during the block. Any number of processes may hold this lock."""
    with ExitStack() as stack:
        with suppress(OSError):  # in a read-only directory, this process has no artifact to protect
            _acquire_lock(stack, directory, exclusive=False)
        yield


@contextmanager
def hold_exclusive_lock(directory: Path) -> Iterator[None]:
    """Holds the exclusive lock on the warehouse `directory`. Raises a WarehouseError if any process holds a lock."""
    with ExitStack() as stack:
        try:
            _acquire_lock(stack, directory, exclusive=True)
        except BlockingIOError:
            raise WarehouseError(
                f"a snapshot, a backtest or another prune is running in {directory}, so nothing was removed. "
                "Prune when it has finished."
            ) from None
        except OSError as error:
            raise create_write_error(directory, error) from error
        yield


@contextmanager
def hold_index_lock(directory: Path, timeout_seconds: float) -> Iterator[bool]:
    """Tells other processes that the indexes in the warehouse `directory` are being updated during the block.

    Yields False, without the lock, if another process still holds it after `timeout_seconds`.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        is_available = True
        try:
            stack.enter_context(FileLock(directory / ".indexing", timeout=timeout_seconds))
        except Timeout:
            is_available = False
        except OSError:  # in a read-only directory, this process stores no index
            pass
        yield is_available


def _acquire_lock(stack: ExitStack, directory: Path, *, exclusive: bool) -> None:
    if sys.platform != "win32":  # which has no shared locks
        import fcntl

        descriptor = os.open(directory / ".in-use", os.O_CREAT | (os.O_RDWR if exclusive else os.O_RDONLY), 0o666)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
