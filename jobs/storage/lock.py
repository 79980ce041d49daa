"""A reentrant inter-process lock on a local path or an S3 URL."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from filelock import FileLock, Timeout

from ctr_models.common.progress import logger
from schemas.errors import UserError
lazy from jobs.storage.lease import S3Lease

_acquired_locks: set[tuple[int, str]] = set()  # Pairs of (thread id, location).


@contextmanager
def acquire_lock(location: str) -> Iterator[None]:
    """Block until this thread owns the lock. A dead process's lock is released: on S3, when its lease expires."""
    key = (threading.get_ident(), location)
    if key in _acquired_locks:
        yield
        return
    with _acquire_process_lock(location):
        _acquired_locks.add(key)
        try:
            yield
        finally:
            _acquired_locks.remove(key)


def _acquire_process_lock(location: str) -> AbstractContextManager[object]:
    if location.startswith("s3://"):
        return S3Lease(location).acquire()
    if "://" in location:
        raise UserError(f"Cannot lock {location}. Set --store to a local directory or an s3:// URL.")
    lock = FileLock(location)
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        logger.info("Waiting for another job that is writing to the store (%s)", location)
        return lock.acquire()
