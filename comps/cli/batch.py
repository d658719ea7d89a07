"""`vlmesh batch`: answers a file of requests or a folder of pictures, and resumes where it stopped."""

import asyncio
import contextlib
import mimetypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from ..common.errors import VlmeshError, one_line
from .batch_folder import RESULTS_SUFFIX, read_folder
from .batch_item import CustomId, Item
from .batch_lines import read_lines
from .batch_results import Results
from .batch_sender import Sender
from .batch_settings import FOLDER_FIELDS, BatchSettings
from .client import Client, Json
from .flags import flag, settings_command

MAX_ERRORS_SHOWN = 10

Source = Callable[[], Iterable[Item]]
"""Reads the input anew at each call, so a file's requests are never all in memory."""


@dataclass
class Tally:
    total: int
    earlier: int
    answered: int = 0
    failed: int = 0

    @property
    def done(self) -> int:
        return self.earlier + self.answered + self.failed

    def __str__(self) -> str:
        earlier = f" ({self.earlier} in an earlier run)" if self.earlier else ""
        left = f", {self.total - self.done} left for the next run" if self.done < self.total else ""
        return f"{self.earlier + self.answered} of {self.total} answered{earlier}, {self.failed} failed{left}"


def run(settings: BatchSettings) -> None:
    if settings.input is None:
        raise VlmeshError("name a JSONL file of requests, or a folder of pictures")
    path = Path(os.path.expanduser(settings.input))
    output = _output_path(path, settings)
    with _open_input(path, settings, output) as source:
        if not any(source()):
            raise VlmeshError(
                f"{path} holds no " + (f"file named {settings.pattern}" if os.path.isdir(path) else "request")
            )
        with Results(output) as results:
            answered = {} if settings.overwrite else results.answered()
            tally = _count(source(), answered, output)
            pending = (item for item in source() if item.custom_id not in answered)
            asyncio.run(_answer(settings, pending, results, tally, output))
    if not tally.earlier + tally.answered:
        raise VlmeshError("every request failed")


def _output_path(path: Path, settings: BatchSettings) -> Path:
    if settings.output_file is None:
        name = "batch" if str(path) == "-" else path.resolve().name if os.path.isdir(path) else path.stem
        return Path(name + RESULTS_SUFFIX)
    output = Path(os.path.expanduser(settings.output_file))
    with contextlib.suppress(OSError):
        if output.samefile(path):
            raise VlmeshError(f"--output-file {output} is the input itself")
    return output


@contextlib.contextmanager
def _open_input(path: Path, settings: BatchSettings, output: Path) -> Iterator[Source]:
    if os.path.isdir(path):
        items = read_folder(path, settings, output)
        yield lambda: items
        return
    with contextlib.ExitStack() as stack:
        try:
            file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
        except OSError as error:
            raise VlmeshError(f"cannot read {path}: {error.strerror}") from None
        if (mimetypes.guess_type(path.name)[0] or "").startswith("image/"):
            raise VlmeshError(f"{path} is one picture; name its folder, or use vlmesh chat --image")
        if given := [name for name in FOLDER_FIELDS if name in settings.model_fields_set]:
            raise VlmeshError(f"{flag(given[0])} is for a folder of pictures; in a file, each line has its own body")
        yield lambda: read_lines(file)


def _count(items: Iterable[Item], answered: dict[CustomId, str], output: Path) -> Tally:
    tally = Tally(0, 0)
    for item in items:
        tally.total += 1
        if item.custom_id is not None and item.custom_id in answered:
            if answered[item.custom_id] != item.id:
                raise VlmeshError(
                    f"{output} answers another request for {item.custom_id!r}: the line, the prompt or its options "
                    "have changed; choose another --output-file, or start again with --overwrite"
                )
            tally.earlier += 1
    return tally


async def _answer(
    settings: BatchSettings, pending: Iterator[Item], results: Results, tally: Tally, output: Path
) -> None:
    async with Client(settings) as client:
        # Also shows a wrong URL or key at once, and before the results are touched.
        model = await client.first_model() if tally.done < tally.total else ""
        sender = Sender(client, settings, model)
        results.start(settings.overwrite)
        with _progress(tally, output) as count:

            async def work() -> None:
                for item in pending:
                    row = await sender.row(item)
                    results.add(row)
                    count(item, row)

            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(settings.concurrency):
                        group.create_task(work())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None


@contextlib.contextmanager
def _progress(tally: Tally, output: Path) -> Iterator[Callable[[Item, Json], None]]:
    """A bar on a terminal; in a log, a line at each tenth."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    failures = TextColumn("{task.fields[failed]} failed")
    columns = (BarColumn(), MofNCompleteColumn(), failures, TimeElapsedColumn(), "ETA", TimeRemainingColumn())
    bar = Progress(
        *columns, console=console, disable=not console.is_interactive, refresh_per_second=2, speed_estimate_period=600
    )
    task = bar.add_task("", total=tally.total, completed=tally.done, failed=0)

    def count(item: Item, row: Json) -> None:
        if row["error"]:
            tally.failed += 1
            if tally.failed <= MAX_ERRORS_SHOWN:
                console.print(one_line(f"{item.label}: {row['error']['message']}"))
        else:
            tally.answered += 1
        bar.update(task, completed=tally.done, failed=tally.failed)
        if bar.disable and tally.done < tally.total and tally.done * 10 % tally.total < 10:
            console.print(f"{tally.done}/{tally.total}")

    try:
        with contextlib.nullcontext() if bar.disable else bar:
            yield count
    finally:
        console.print(one_line(f"{tally}; results are in {output}"))


command = settings_command(BatchSettings, run, "input")
