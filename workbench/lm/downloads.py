"""Everything that the workbench downloads: a corpus by its URL, and files from the Hugging Face Hub."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from workbench import urls
from workbench.errors import WorkbenchError, name_cause


def cache_folder() -> Path:
    """Returns the user's cache for the workbench, as the operating system names it."""
    import pooch

    return Path(pooch.os_cache("shard-workbench"))


def from_url(url: str, sha256: str) -> Path:
    """Returns the checked copy of a file in the user's cache. Neither the log nor an error shows the URL's secrets."""
    import pooch

    shown = urls.without_secrets(url)

    def download(_: str, target: str, registry: None) -> None:
        try:
            pooch.downloaders.choose_downloader(url)(url, target, registry)
        except Exception as error:
            raise OSError(f"{name_cause(error)}.") from None

    name = pooch.utils.unique_file_name(url)
    try:
        return Path(pooch.retrieve(shown, f"sha256:{sha256}", name, cache_folder(), downloader=download))
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"Cannot download {shown}: {error} Set data.path to a copy of it.") from None


def from_hub(name: str, revision: str | None, patterns: Sequence[str], enough: Sequence[str] = ()) -> Path:
    """Returns the folder of a repository's files that match `patterns`, which is named for its commit.

    The Hub is not asked if its cache holds the files that are `enough`. An error's message is the cause alone.
    """
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise WorkbenchError("that needs the `hf` extra: pip install huggingface_hub") from None
    with contextlib.suppress(OSError, ValueError):
        if enough:
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=[*enough], local_files_only=True))
            if all((folder / file).exists() for file in enough):
                return folder
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns]))
    except Exception as error:
        raise WorkbenchError(str(error).strip().partition("\n")[0]) from None
