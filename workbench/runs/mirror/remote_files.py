"""A mirror's URL, and the files under it, through fsspec.

The URL is stored and shown, so it may hold no credentials. No refusal repeats it, and no text of a client's error
leaves this module.
"""

import contextlib
import errno
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from workbench.disk import flush
from workbench.errors import WorkbenchError, name_cause

LOCAL = "file://"  # what follows is a path, taken literally
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*)://(?P<host>[^/]*)(?P<path>.*)")
_HOST = re.compile(r"[\w.-]+(:\d{1,5})?")
_USER = re.compile(r"://([^/]*|[^/]*:.*)@")  # a password may hold a slash
_NO_CREDENTIALS = (
    "the mirror's URL may have no user name, password, query (?), fragment (#) or chain (::), since it is stored and "
    "shown. Give credentials as the store's client expects them, such as in AWS_ACCESS_KEY_ID."
)
_NOT_A_URL = "the mirror must be a URL such as s3://bucket/run or file:///mnt/backup/run, or an absolute path."
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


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


class Unreachable(WorkbenchError):
    """The store did not do what was asked. This says nothing about what it holds."""


class Absent(Unreachable):
    """The store answered that there is no such file."""


def check_protocol(url: str) -> None:
    """Raises unless the packages for `url` are installed. It contacts nothing."""
    protocol = url.partition("://")[0]
    try:
        import fsspec

        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        package = _PACKAGES.get(protocol) or getattr(error.__cause__, "name", None) or "fsspec"
        needed = "the `remote` extra" if package in ("fsspec", "s3fs") else "a package"
        raise WorkbenchError(f"A mirror at {protocol}:// needs {needed}: pip install {package}") from None
    except ValueError:
        raise WorkbenchError(f"fsspec knows no protocol {protocol}://. Try s3://, gs:// or file://.") from None


class RemoteFiles:
    """The files under `url`, by relative name. Nothing is cached."""

    def __init__(self, url: str):
        check_protocol(url)
        import fsspec

        self.url = url
        self._is_local = url.startswith(LOCAL)
        if self._is_local:  # fsspec would read `::` in the path as a chain of URLs
            self._system, self._root = fsspec.filesystem("file"), url.removeprefix(LOCAL)
            return
        with self._asking("open"):
            self._system, self._root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)

    @contextlib.contextmanager
    def _asking(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            kind = Absent if isinstance(error, FileNotFoundError) else Unreachable
            raise kind(f"Cannot {verb} {self.url} ({name_cause(error)}).") from None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _prepared(self, name: str) -> str:
        path = self._path(name)
        if not self._system.async_impl:  # an object store has no folders, and would make a bucket
            self._system.makedirs(posixpath.dirname(path), exist_ok=True)
        return path

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(Absent), self._asking("list"):
            return [posixpath.basename(path.rstrip("/")) for path in self._system.ls(self._path(folder), detail=False)]
        return []

    def read(self, name: str) -> bytes:
        with self._asking("read from"):
            return self._system.cat_file(self._path(name))

    def download(self, name: str, target: Path) -> None:
        with self._asking("copy from"):
            self._system.get_file(self._path(name), str(target))

    def write(self, name: str, source: bytes | Path) -> None:
        with self._asking("write to"):
            path = self._prepared(name)
            if isinstance(source, Path):
                self._system.put_file(str(source), path)
            else:
                self._system.pipe_file(path, source)
            if self._is_local:
                flush(Path(path))

    def create(self, name: str, content: bytes) -> bool:
        """Writes a file, whole or not at all, unless it exists. Returns whether it did."""
        with self._asking("write to"):
            path = self._prepared(name)
            try:
                if self._is_local:
                    _create_on_disk(Path(path), content)
                else:
                    self._system.pipe_file(path, content, mode="create")
            except OSError:  # not every store's refusal comes as a FileExistsError
                if self._system.exists(path):
                    return False
                raise
        return True

    def remove(self, name: str) -> None:
        """Removes a file, or a folder of files, and checks that it has gone.

        fsspec's `rm` would read the path as a glob pattern, and s3fs's does not raise when a store refuses.
        """
        path = self._path(name)
        with contextlib.suppress(Absent), self._asking("delete from"):
            for file in self._system.find(path):
                self._system.rm_file(file)
            if not self._system.async_impl and self._system.isdir(path):  # an object store has no folders
                self._system.rmdir(path)
            if self._system.find(path):
                raise PermissionError(errno.EPERM, "the files are still there")


def _create_on_disk(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        flush(draft)
        try:
            os.link(draft, path)
        except OSError:  # the name is taken, or this file system has no hard links
            with path.open("xb") as file:
                file.write(content)
        flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)
