"""Downloads from the Hugging Face hub into its shared cache."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from ..common.errors import VlmeshError


def download_snapshot(model: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder, named after the commit, with the top-level files that match."""
    with _hub_errors(model), _no_progress_bars():
        return Path(hub.snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))


def download_file(model: str, commit: str, name: str) -> Path:
    with _hub_errors(f"{name} of {model}"):
        return Path(hub.hf_hub_download(model, name, revision=commit))


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Small files come in a moment, and a bar for them would stand before every one-line error."""
    were_off = are_progress_bars_disabled()
    if not were_off:
        disable_progress_bars()
    try:
        yield
    finally:
        if not were_off:
            enable_progress_bars()


@contextlib.contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise VlmeshError(f"{what} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except hub_errors.RevisionNotFoundError:
        raise VlmeshError(f"the hub has no such --revision of {what}") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.RemoteEntryNotFoundError, hub_errors.HFValidationError):
        raise VlmeshError(f"cannot find {what}, on disk or on the hub; a private model needs HF_TOKEN") from None
    except Exception as error:  # the library passes on those of its HTTP client, and of the disk
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise VlmeshError(f"cannot download {what}: {reason}") from None
