import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from jobs.storage.lease import S3Lease
from jobs.storage.lock import acquire_lock
from schemas.errors import RetryableError, UserError

TTL_SECONDS = 4.0
OWNER_SCRIPT = """
import sys
from jobs.storage.lease import S3Lease
with S3Lease(sys.argv[1], float(sys.argv[2])).acquire():
    print("acquired", flush=True)
    sys.stdin.read()
"""


@contextmanager
def start_owner_process(location, ttl_seconds=TTL_SECONDS):
    """Yield a subprocess that owns the lease until its standard input is closed."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", OWNER_SCRIPT, location, str(ttl_seconds)]
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() == "acquired\n"
        yield process


def acquire_and_release(location):
    with S3Lease(location, TTL_SECONDS).acquire():
        pass


@pytest.mark.parametrize("use_s3", [False, True])
def test_lock_is_reentrant_and_excludes_other_threads(use_s3, tmp_path, request):
    location = f"{request.getfixturevalue('s3').url if use_s3 else tmp_path}/store/writer.lock"
    acquired_event = threading.Event()

    def acquire_in_thread():
        with acquire_lock(location):
            acquired_event.set()

    with ThreadPoolExecutor(1) as pool, acquire_lock(location):
        with acquire_lock(location):
            pool.submit(acquire_in_thread)
        assert not acquired_event.wait(0.5)
    assert acquired_event.is_set()


def test_concurrent_leases_are_mutually_exclusive(s3):
    leases, barrier, events = [S3Lease(f"{s3.url}/lock", 12) for _ in range(3)], threading.Barrier(3), []

    def run_critical_section(lease):
        barrier.wait()
        with lease.acquire():
            events.append("enter")
            time.sleep(0.2)
            events.append("exit")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_critical_section, leases))
    assert events == ["enter", "exit"] * 3


def test_lease_is_renewed_until_its_owner_is_killed(s3):
    with ThreadPoolExecutor(1) as pool, start_owner_process(f"{s3.url}/lock") as process:
        waiter = pool.submit(acquire_and_release, f"{s3.url}/lock")
        time.sleep(1.5 * TTL_SECONDS)
        assert not waiter.done()
        assert process.poll() is None
        process.kill()
        waiter.result(timeout=60)


def test_owner_exits_when_its_lease_is_taken_over(s3):
    with start_owner_process(f"{s3.url}/lock", 12) as process:
        s3.client.put_object(Bucket=s3.bucket, Key="lock", Body=b"another job\n")
        assert process.wait(60) == 1
        assert "Another job has taken the lock" in process.stderr.read()
    assert s3.client.get_object(Bucket=s3.bucket, Key="lock")["Body"].read() == b"another job\n"


def test_owner_exits_when_it_cannot_renew(s3):
    with start_owner_process(f"{s3.url}/lock") as process:
        s3.intercept = lambda environ: "503 Service Unavailable"
        assert process.wait(60) == 1
        assert "could not renew the lock" in process.stderr.read()


@pytest.mark.parametrize("header", ["HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"])
def test_server_without_conditional_writes_is_rejected(s3, header):
    def drop_header(environ):
        environ.pop(header, None)

    s3.intercept = drop_header
    with pytest.raises(UserError, match="ignores If-Match"):
        acquire_and_release(f"{s3.url}/lock")


def test_missing_bucket_is_a_user_error_and_an_outage_is_retryable(s3):
    with pytest.raises(UserError, match=r"s3://absent/lock.*NoSuchBucket"):
        acquire_and_release("s3://absent/lock")
    s3.intercept = lambda environ: "503 Service Unavailable"
    with pytest.raises(RetryableError, match="AWS_ENDPOINT_URL"):
        acquire_and_release(f"{s3.url}/lock")


def test_unsupported_url_scheme_is_rejected():
    with pytest.raises(UserError, match="a local directory or an s3:// URL"), acquire_lock("other://store/writer.lock"):
        pass
