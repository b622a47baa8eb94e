"""The URL of a run's mirror. It is stored and shown, so it may hold no credentials, and no refusal repeats it."""

import os
import re

from workbench.errors import WorkbenchError

LOCAL = "file://"  # what follows is a path, taken literally
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<host>[^/]*)(?P<path>.*)")
_HOST = re.compile(r"[\w.-]+(:\d{1,5})?")
_USER = re.compile(r"://([^/]*|[^/]*:.*)@")  # a password may hold a slash
_NO_CREDENTIALS = (
    "the mirror's URL may have no user name, password, query (?), fragment (#) or chain (::), since it is stored and "
    "shown. Give credentials as the store's client expects them, such as in AWS_ACCESS_KEY_ID."
)
_NOT_A_URL = "the mirror must be a URL such as s3://bucket/run or file:///mnt/backup/run, or an absolute path."


def check_url(url: object) -> str:
    """Returns `url` in the form in which it is stored. An absolute path becomes a `file://` URL."""
    url = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(url, str) or "\0" in url:
        raise WorkbenchError(_NOT_A_URL)
    if url.startswith(("/", "file:///")):
        if not (path := url.removeprefix(LOCAL).rstrip("/")):
            raise WorkbenchError(_NOT_A_URL)
        return LOCAL + path
    parts = _URL.fullmatch(url.rstrip("/"))
    if any(mark in url for mark in ("?", "#", "::")) or _USER.search(url):
        raise WorkbenchError(_NO_CREDENTIALS)
    if not parts or not url.isprintable() or parts["scheme"] in ("file", "local") or not _HOST.fullmatch(parts["host"]):
        raise WorkbenchError(_NOT_A_URL)
    if parts["scheme"] in ("http", "https"):
        raise WorkbenchError("the mirror cannot be a web address. Write s3://bucket/run, and set AWS_ENDPOINT_URL.")
    return parts[0]
