"""The results file, which is also the only record of how far a batch has come.

A request is done once its row is there in full. So whenever the process dies, the next run needs only to cut off
half a row and to send what has none.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from ..common.errors import VlmeshError
from .batch_item import ID_FAMILY, ID_PREFIX, CustomId
from .client import Json

_ROW_START = f'{{"id": "{ID_FAMILY}'.encode()


class Results:
    """Holds the file's lock. Nothing in the file changes before `start`."""

    def __init__(self, path: Path) -> None:
        self._name = path
        self._path = path.resolve()  # a link stays a link when the file is replaced
        self._is_clean = True
        with self._errors():
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise VlmeshError(f"--output-file {path}: it must be a regular file, which a later run can read")
            self._file = self._open_locked(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def answered(self) -> dict[CustomId, str]:
        """The ids of the rows without an error, by custom_id."""
        with self._errors():
            return {row["custom_id"]: row["id"] for row, _ in self._answers()}

    def start(self, overwrite: bool) -> None:
        """Leaves only whole answers in the file. Error rows go, since their requests are tried again."""
        with self._errors():
            if overwrite:
                self._file.truncate(0)
            elif not self._is_clean:
                draft = self._path.with_name(f".{self._path.name}.draft")
                with contextlib.ExitStack() as stack:
                    file = stack.enter_context(self._open_locked(draft))
                    file.truncate(0)
                    shutil.copymode(self._path, draft)
                    for _, line in self._answers():
                        _append(file, line)
                    os.fsync(file.fileno())
                    draft.replace(self._path)
                    stack.pop_all()
                self._file.close()
                self._file = file

    def add(self, row: Json) -> None:
        with self._errors():
            _append(self._file, json.dumps(row).encode())

    def _answers(self) -> Iterator[tuple[Json, bytes]]:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                row = self._row(number, line)
                if row and not row["error"]:
                    yield row, _bare(line)
                if not row or row["error"] or not line.endswith(b"\n"):
                    self._is_clean = False

    def _row(self, number: int, line: bytes) -> Json | None:
        """None for a blank line or half a row."""
        text = _bare(line)
        try:
            row: Json = json.loads(text)
            if row["id"].startswith(ID_PREFIX) and type(row["custom_id"]) in (str, int, type(None)) and "error" in row:
                return row
        except ValueError:
            if text[: len(_ROW_START)] == _ROW_START[: len(text)]:
                return None
        except (LookupError, TypeError, AttributeError, RecursionError):
            pass
        raise VlmeshError(
            f"line {number} of {self._name} is not a result of this version of vlmesh batch; "
            "choose another --output-file, or replace this one with --overwrite"
        )

    def _open_locked(self, path: Path) -> IO[bytes]:
        file = path.open("ab", buffering=0)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # else another run has just replaced it
                return file
        file.close()
        raise VlmeshError(f"another vlmesh batch is writing {self._name}")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise VlmeshError(f"cannot write {self._name}: {error.strerror}") from None


def _append(file: IO[bytes], line: bytes) -> None:
    rest = memoryview(line + b"\n")
    while rest:
        rest = rest[file.write(rest) :]


def _bare(line: bytes) -> bytes:
    return line.rstrip(b"\0").strip()  # a loss of power can leave zeros
