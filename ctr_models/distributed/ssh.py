"""Host-key verification, and the allowlist of variables for ssh command lines, which all local users can read."""

import re
import shlex
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from schemas.errors import UserError

SSH_COMMAND = ("ssh", "-o", "PasswordAuthentication=no", "-o", "StrictHostKeyChecking=yes")
_CONNECT_TIMEOUT_SECONDS = 10
_FORWARDED_NAMES = re.compile(
    r"PATH|LD_LIBRARY_PATH|LD_PRELOAD|VIRTUAL_ENV|CC|CXX|TMPDIR|TZ|LANG|LC_\w+|SSL_CERT_(FILE|DIR)"
    r"|PYTHON(PATH|HASHSEED|UNBUFFERED|WARNINGS)"
    r"|(HOROVOD|GLOO|NCCL|CUDA|CUBLAS|CUDNN|TORCH|TORCHINDUCTOR|PYTORCH|TRITON|NUMBA|G?OMP|MKL|OPENBLAS|FI|UCX)_\w+"
    r"|AWS_(REGION|DEFAULT_REGION|ENDPOINT_URL|ENDPOINT_URL_S3|ALLOW_HTTP|CA_BUNDLE|EC2_METADATA_DISABLED"
    r"|PROFILE|CONFIG_FILE|SHARED_CREDENTIALS_FILE)"
)
_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSW|_KEY\b")
_URL_WITH_CREDENTIALS = re.compile(r"://\S*[@?]")


def is_forwarded(name: str, value: str) -> bool:
    """Return whether an environment variable is passed to remote workers."""
    may_be_secret = _SECRET_NAME.search(name) or _URL_WITH_CREDENTIALS.search(value)
    return bool(_FORWARDED_NAMES.fullmatch(name)) and not may_be_secret


def verify_host_keys(hosts: Iterable[str]) -> None:
    """Raise `UserError` if ssh rejects a host's key. Other failures may be transient, and are left to the launcher."""
    with ThreadPoolExecutor() as executor:
        list(executor.map(_verify_host_key, hosts))


def _verify_host_key(host: str) -> None:
    command = [*SSH_COMMAND, "-o", f"ConnectTimeout={_CONNECT_TIMEOUT_SECONDS}", host, "true"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode and "Host key verification failed" in result.stderr:
        raise UserError(
            f"--hosts: the ssh host key of {host} is unknown or has changed. "
            f"Verify its fingerprint and add it to known_hosts, as `ssh {shlex.quote(host)}` offers to do."
        )
