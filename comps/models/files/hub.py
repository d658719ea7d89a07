"""Downloads from the Hugging Face hub into its shared cache."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from ...common.errors import VlmeshError
from .progress import progress_class

log = logging.getLogger(__name__)

_ASK_TIMEOUT_S = 10
_NOT_FOUND = (hub_errors.RepositoryNotFoundError, hub_errors.RemoteEntryNotFoundError, hub_errors.HFValidationError)


def download_snapshot(model: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder, named after the commit, with the top-level files that match."""
    token = _token()
    # Small files come in a moment, and a bar for them would stand before every one-line error.
    with _hub_errors(model, token), disable_progress_bars():
        return Path(
            hub.snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], token=token
            )
        )


def download_file(model: str, commit: str, name: str) -> Path:
    """Processes that share a cache take turns, and a file appears only once it is whole."""
    token = _token()
    log.info("fetching %s of %s", name, model)
    with _hub_errors(f"{name} of {model}", token):
        path = Path(hub.hf_hub_download(model, name, revision=commit, token=token, tqdm_class=progress_class()))
    _remove_leftovers(path.parents[name.count("/") + 2] / "blobs")
    return path


def has_file(model: str, commit: str, name: str) -> bool:
    """By the listing that came with the snapshot, or else by one short request. False if there is neither."""
    with contextlib.suppress(hub_errors.CachedRepoTreeNotFoundError):
        return any(file.path == name for file in hub.get_cached_repo_tree(model, revision=commit))
    if constants.is_offline_mode():
        return False
    token = _token()
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(model, name, revision=commit), token=token, timeout=_ASK_TIMEOUT_S)
    except Exception:  # as in _hub_errors
        return False
    return True


def listed_files(model: str, commit: str) -> list[str]:
    """By the listing that came with the snapshot, if there is one."""
    with contextlib.suppress(hub_errors.CachedRepoTreeNotFoundError):
        return [file.path for file in hub.get_cached_repo_tree(model, revision=commit)]
    return []


def listed_bytes(model: str, commit: str, names: list[str]) -> int:
    """The files' size by the listing that came with the snapshot, or 0 if there is none."""
    with contextlib.suppress(hub_errors.CachedRepoTreeNotFoundError):
        return sum(file.size for file in hub.get_cached_repo_tree(model, revision=commit) if file.path in names)
    return 0


def _token() -> str | Literal[False]:
    """Checked here, since an HTTP client quotes a header that it cannot send, and that would be logged."""
    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN or constants.is_offline_mode():
        return False
    try:
        token = os.fsencode(hub.get_token() or "").decode("utf-8-sig", errors="replace").strip()
    except PermissionError:  # a shared cache may hold the token file of the user who filled it
        return False
    if not re.fullmatch(r"[!-~]*", token):
        raise VlmeshError("HF_TOKEN holds a space or a character outside ASCII; copy the token again")
    return token or False


def _remove_leftovers(blobs: Path) -> None:
    """A process that is killed leaves BLOB.ID.incomplete behind for good. Once BLOB exists, nobody writes to those."""
    for partial in blobs.glob("*.incomplete"):
        if (blobs / partial.name.partition(".")[0]).exists():
            with contextlib.suppress(OSError):
                partial.unlink()


@contextlib.contextmanager
def _hub_errors(what: str, token: str | Literal[False]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library passes on those of its HTTP client, and of the disk
        raise VlmeshError(_explain(error, what, has_token=bool(token))) from None


def _explain(error: Exception, what: str, has_token: bool) -> str:
    cause = error.__cause__ or error
    if isinstance(error, hub_errors.GatedRepoError):
        if has_token:
            return f"{what} is gated, and the hub refused HF_TOKEN: accept its terms with the account of that token"
        return f"{what} is gated: accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"the hub has no such --revision of {what}"
    if isinstance(error, _NOT_FOUND):
        return f"cannot find {what}, on disk or on the hub; a private model needs HF_TOKEN"
    statuses = {e.response.status_code for e in (error, cause) if isinstance(e, hub_errors.HfHubHTTPError)}
    if has_token and statuses & {401, 403}:
        return f"the hub refused HF_TOKEN for {what}; it may have expired, or lack the right to read the model"
    if constants.is_offline_mode():
        return f"the cache {constants.HF_HUB_CACHE} lacks {what}, and HF_HUB_OFFLINE forbids a download"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC):
        return f"cannot save {what} in {constants.HF_HUB_CACHE}: {error.strerror}; HF_HOME moves the cache"
    return f"cannot download {what}: " + str(cause).strip().partition("\n")[0]
