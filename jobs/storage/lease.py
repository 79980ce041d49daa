"""A lock on S3: a lease on one object, acquired and renewed by conditional writes.

The owner rewrites the object several times per TTL. Another process may take over an object whose ETag it has seen
unchanged for a full TTL, so clocks are never compared across machines. An owner that cannot renew exits before then.
"""

import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from ctr_models.common import files
from ctr_models.common.progress import logger

DEFAULT_TTL_SECONDS = 60.0
_RENEWALS_PER_TTL = 12
# The owner exits after this fraction of the TTL without a renewal. The remainder lets an in-flight write finish.
_RENEWAL_DEADLINE_FRACTION = 2 / 3
_CONFLICT_ERROR_CODES = ("PreconditionFailed", "ConditionalRequestConflict")
_NO_OWNER = ""


class S3Lease:
    """A lease on the object at the s3:// URL `location`, which expires `ttl_seconds` after its last renewal."""

    def __init__(self, location: str, ttl_seconds: float = DEFAULT_TTL_SECONDS) -> None:
        self._location, self._ttl_seconds = location, ttl_seconds
        self._renewal_interval = ttl_seconds / _RENEWALS_PER_TTL
        bucket, _, key = location.removeprefix("s3://").partition("/")
        self._object_address = {"Bucket": bucket, "Key": key}
        timeout_config = Config(connect_timeout=10, read_timeout=10, retries={"mode": "standard"})
        self._client = boto3.Session().client(
            "s3", files.get_s3_region(), endpoint_url=files.get_s3_endpoint(), config=timeout_config
        )
        self._owner_id = f"process {os.getpid()} on {socket.gethostname()} ({uuid.uuid4().hex[:8]})"
        self._last_renewal_time = 0.0

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Block until the lease is acquired, and renew it in the background. Losing it terminates the process.

        Raise UserError if the server rejects the requests or ignores conditions, and RetryableError if it is down.
        """
        try:
            self._wait_for_ownership()
        except (BotoCoreError, ClientError) as error:
            is_rejected = isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
            is_permanent = is_rejected or isinstance(error, NoCredentialsError)
            raise files.make_s3_error(self._location, error, is_permanent) from None
        stop_event = threading.Event()
        # The watchdog has a separate thread, because a renewal request can block past the deadline.
        targets = (self._run_renewal_loop, self._run_watchdog)
        threads = [threading.Thread(target=target, args=(stop_event,), daemon=True) for target in targets]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop_event.set()
            for thread in threads:
                thread.join()
            # If the release fails, the lease expires.
            with suppress(BotoCoreError, ClientError):
                owner, etag = self._read_owner()
                if owner == self._owner_id:
                    self._try_write_owner(_NO_OWNER, etag)

    def _wait_for_ownership(self) -> None:
        last_etag, last_change_time, has_logged = None, 0.0, False
        while True:
            owner, etag = self._read_owner()
            if etag != last_etag:
                last_etag, last_change_time = etag, time.monotonic()
            if owner in (_NO_OWNER, self._owner_id) or time.monotonic() - last_change_time > self._ttl_seconds:
                if self._try_write_owner(self._owner_id, etag):
                    break
            elif not has_logged:
                logger.info("Waiting for %s, which is writing to the store (%s)", owner, self._location)
                has_logged = True
            time.sleep(self._renewal_interval)
        # Both of these writes fail on a server that supports conditions.
        if self._try_write_owner(_NO_OWNER, None) or self._try_write_owner(_NO_OWNER, '"stale"'):
            cause = "the server ignores If-Match or If-None-Match on writes"
            raise files.make_s3_error(self._location, cause, is_permanent=True)

    def _run_renewal_loop(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(self._renewal_interval):
            with suppress(BotoCoreError, ClientError):
                # Reading first recovers the ETag after a write whose response was lost.
                owner, etag = self._read_owner()
                if owner != self._owner_id:
                    self._exit_process("Another job has taken")
                self._try_write_owner(self._owner_id, etag)

    def _run_watchdog(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(self._renewal_interval / 10):
            if time.monotonic() - self._last_renewal_time > _RENEWAL_DEADLINE_FRACTION * self._ttl_seconds:
                self._exit_process("This job could not renew")

    def _exit_process(self, cause: str) -> NoReturn:
        """Exit immediately, as an exception cannot interrupt a blocking call. Every step is safe to kill and rerun."""
        try:
            print(f"Error: {cause} the lock {self._location}. Run the command again.", file=sys.stderr, flush=True)
        finally:
            os._exit(1)

    def _read_owner(self) -> tuple[str, str | None]:
        """Return the owner's id and the object's ETag, which is None if the object does not exist."""
        try:
            response = self._client.get_object(**self._object_address)
        except self._client.exceptions.NoSuchKey:
            return _NO_OWNER, None
        return response["Body"].read().decode().partition("\n")[0], response["ETag"]

    def _try_write_owner(self, owner: str, expected_etag: str | None) -> bool:
        """Write `owner` if the object has `expected_etag` (None: if it does not exist). Return whether it did."""
        condition = {"IfMatch": expected_etag} if expected_etag else {"IfNoneMatch": "*"}
        body = f"{owner}\n{uuid.uuid4().hex}\n".encode()  # The nonce gives each write a new ETag.
        start_time = time.monotonic()
        try:
            self._client.put_object(**self._object_address, Body=body, **condition)
        except ClientError as error:
            if error.response["Error"]["Code"] in _CONFLICT_ERROR_CODES:
                return False
            raise
        self._last_renewal_time = start_time
        return True
