"""The requests for a folder of pictures and one prompt."""

import fnmatch
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import VlmeshError
from .batch_item import Item
from .batch_settings import BatchSettings
from .chat import DEFAULT_QUESTION
from .client import Json, image_part

MAX_PICTURE_BYTES = 90 << 20  # no gateway takes a larger body
_LITTER = ("thumbs.db", "desktop.ini", "__macosx")
RESULTS_SUFFIX = ".results.jsonl"


def read_folder(folder: Path, settings: BatchSettings, output: Path) -> list[Item]:
    """One item for each file, in subfolders too. The server tells from a file's bytes whether it is a picture."""
    question = DEFAULT_QUESTION if settings.prompt is None else settings.prompt
    # The picture's part lacks only its URL, so that an item's id covers `detail`.
    content = [{"type": "image_url", "image_url": {"detail": settings.detail}}, {"type": "text", "text": question}]
    system = [{"role": "system", "content": settings.system}] if settings.system else []
    body: Json = {"messages": [*system, {"role": "user", "content": content}], "temperature": settings.temperature}
    if settings.max_tokens:
        body["max_tokens"] = settings.max_tokens
    patterns = [pattern.strip() for pattern in settings.pattern.lower().split(",")]
    items, output = [], output.resolve()
    for path, error in _walk(folder, frozenset()):
        name = _custom_id(path.relative_to(folder))
        if error:
            items.append(Item(name, problem=("unreadable_file", f"cannot list the folder: {error.strerror}")))
        elif path.name.endswith(RESULTS_SUFFIX) or (path.name == output.name and path.resolve() == output):
            continue
        elif any(fnmatch.fnmatchcase(path.name.lower(), pattern) for pattern in patterns):
            items.append(Item(name, body=body, picture=path))
    return items


def with_picture(body: Json, path: Path) -> Json:
    """Raises VlmeshError if the file cannot be sent."""
    try:
        status = path.stat()
    except OSError as error:
        raise VlmeshError(f"cannot read the file: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise VlmeshError("it is not a regular file")
    if status.st_size > MAX_PICTURE_BYTES:
        raise VlmeshError(f"the file is larger than {MAX_PICTURE_BYTES >> 20} MiB")
    *earlier, turn = body["messages"]
    place, question = turn["content"]
    picture = image_part(path.absolute(), place["image_url"]["detail"])  # absolute, or a leading ~ would mean a home
    return body | {"messages": [*earlier, turn | {"content": [picture, question]}]}


def _custom_id(path: Path) -> str:
    r"""A byte that is not UTF-8 is written \xNN and a backslash is doubled, so no two names give one id."""
    return os.fsencode(path).replace(b"\\", b"\\\\").decode("utf-8", "backslashreplace")


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[tuple[Path, OSError | None]]:
    """Follows links, except those that lead back up."""
    if (real := folder.resolve()) in ancestors:
        return
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        yield folder, error
        return
    for path in paths:
        if path.name.startswith(".") or path.name.lower() in _LITTER:
            continue
        if os.path.isdir(path):
            yield from _walk(path, ancestors | {real})
        else:
            yield path, None
