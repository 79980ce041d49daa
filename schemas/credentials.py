"""Rejects URLs that contain credentials, because URLs are written to logs, messages, reports and bundles."""

import re

from schemas.errors import UserError

# Matches a URL with user info (the password may contain a slash) or with a query string.
_URL_WITH_CREDENTIALS = re.compile(r"\s*[a-z][a-z0-9+.:-]*://([^/]*@|[^/]*:.*@|.*\?)", re.IGNORECASE | re.DOTALL)


def check_no_credentials(config: object, key_path: str = "") -> None:
    """Raise UserError if a string, or any string in nested dicts and lists, is a URL with credentials.

    The message names `key_path` and never includes the URL.
    """
    if isinstance(config, dict):
        for key, value in config.items():
            check_no_credentials(key, key_path)
            check_no_credentials(value, f"{key_path}.{key}".lstrip("."))
    elif isinstance(config, list):
        for value in config:
            check_no_credentials(value, key_path)
    elif isinstance(config, str) and _URL_WITH_CREDENTIALS.match(config):
        prefix = f"{key_path}: " if key_path else ""
        raise UserError(
            f"{prefix}A URL contains a user name, a password or a query string, which would be written to logs. "
            "Remove it from the URL, and set the environment variables AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, "
            "if needed, AWS_SESSION_TOKEN, AWS_REGION and AWS_ENDPOINT_URL."
        )
