"""`vlmesh batch`: answers a folder of files or a file of requests, and resumes where it stopped."""

import asyncio
import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import VlmeshError
from ...common.settings import variables
from ..client import Client
from ..flags import Parser, read_settings, variable, with_config
from ..local.private import PrivateMesh
from ..settings import ServeSettings
from .earlier import Review, review
from .fields.schema import Schema, read_schema
from .folder import RESULTS_SUFFIX
from .inputs import Source, holds_requests, open_folder, open_requests
from .item import CustomId
from .models import Models
from .progress import Progress
from .reader import Reader
from .results import Answer, Results, holds_results
from .runner import Runner
from .sender import Sender
from .settings import BatchSettings
from .table.layout import Layout
from .table.table import Table

_OF_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".tsv")


@dataclass(frozen=True)
class _Job:
    source: Source
    num_skipped: int
    schema: Schema | None
    output: Path
    results: Results
    table: Table | None


def run(settings: BatchSettings) -> None:
    """Whatever can be checked without a server comes first, since one of our own takes a while to start."""
    if settings.input is None:
        raise VlmeshError("name a folder of pictures, documents or videos, or a JSONL file of requests")
    with contextlib.ExitStack() as stack:
        job = _open_job(Path(os.path.expanduser(settings.input)), settings, stack)
        answers = {} if settings.overwrite else job.results.answered()
        settings = stack.enter_context(_with_server(settings))
        models = Models(settings)  # also shows a wrong URL or key at once, and before the results are touched
        earlier = _resume(job, answers, models, settings)
        with Progress(earlier.tally, job.output) as progress:
            try:
                asyncio.run(_answer(job, settings, models, earlier, progress))
            finally:
                if earlier.to_lengthen:
                    job.results.drop_superseded()
                if job.table:
                    job.table.update(job.results)
        if (tally := earlier.tally).failed:
            raise VlmeshError(f"{tally.failed} of {tally.total} requests failed; the same command tries them again")
        _check_model_stayed(settings, models)


def _open_job(path: Path, settings: BatchSettings, stack: contextlib.ExitStack) -> _Job:
    is_lines, output = holds_requests(path), _output_path(path, settings)
    schema: Schema | None = None
    table: Table | None = None
    if is_lines:
        source, num_skipped = stack.enter_context(open_requests(path, settings)), 0
    else:
        schema = read_schema(settings)
        source, num_skipped = open_folder(path, settings, schema, output)
    if schema and output.suffix.lower() in _OF_SPREADSHEETS:
        raise VlmeshError(f"--output-file {output} would get JSON lines; for a table, give a name that ends in .csv")
    if output.suffix.lower() == ".csv":
        if is_lines or (not schema and not settings.overwrite and holds_results(output)):
            print(f"{output} gets JSON lines; only a new file for a folder becomes a table", file=sys.stderr)
        else:
            table = Table(output, Layout(schema, settings), settings.delimiter, settings.overwrite)
    if settings.explode and not table:
        raise VlmeshError("--explode is for a table; give an --output-file that ends in .csv")
    results = stack.enter_context(Results(Path(f"{output}{RESULTS_SUFFIX}") if table else output))
    return _Job(source, num_skipped, schema, output, results, table)


def _output_path(path: Path, settings: BatchSettings) -> Path:
    if settings.output_file is None:
        name = "batch" if str(path) == "-" else path.resolve().name if os.path.isdir(path) else path.stem
        return Path(name + RESULTS_SUFFIX)
    output = Path(os.path.expanduser(settings.output_file))
    for name, other in {"input": path, "schema": settings.json_schema}.items():
        with contextlib.suppress(OSError):
            if other and output.samefile(other):
                raise VlmeshError(f"--output-file {output} is the {name} itself")
    return output


@contextlib.contextmanager
def _with_server(settings: BatchSettings) -> Iterator[BatchSettings]:
    """With --serve, the settings that reach a mesh of our own. Variables that name another server give way."""
    if not settings.serve:
        yield settings
        return
    if "url" in settings.model_fields_set and variable("url").lower() not in variables():
        raise VlmeshError("give either --serve or --url")
    try:
        words = shlex.split(settings.serve_flags)
    except ValueError as error:
        raise VlmeshError(f"--serve-flags: {str(error).lower()}") from None
    given = Parser("serve", "", ServeSettings, None, {}).given(words)
    given["model"] = settings.serve
    adapter = None if settings.model == variables().get(variable("model").lower()) else settings.model
    if adapter and adapter not in read_settings(ServeSettings, with_config(ServeSettings, given)).lora_modules:
        raise VlmeshError("give either --serve or --model, unless that names one of --lora-modules in --serve-flags")
    with PrivateMesh(given) as mesh:
        yield settings.model_copy(update={"url": mesh.url, "api_key": mesh.api_key, "model": adapter})


def _resume(job: _Job, answers: dict[CustomId, Answer], models: Models, settings: BatchSettings) -> Review:
    """The table goes first, so that no kill leaves it with lines that the results have lost."""
    earlier = review(job.source(), answers, models, settings)
    earlier.tally.skipped = job.num_skipped
    if job.table:  # whose columns could not show them
        schema = job.schema.digest if job.schema else None
        others = [name for name, answer in answers.items() if answer.schema != schema]
        earlier.changed |= dict.fromkeys(others, "the fields have changed")
    _refuse_to_mix(earlier, len(answers), settings, job.output)
    if job.table and settings.overwrite:
        job.table.clear()
    elif job.table:
        job.table.update(job.results, earlier.changed, settings.redo_changed)
    job.results.start(settings.overwrite, earlier.changed)
    return earlier


def _refuse_to_mix(earlier: Review, num_answers: int, settings: BatchSettings, output: Path) -> None:
    if earlier.changed and not settings.redo_changed:
        name, cause = next(iter(earlier.changed.items()))
        raise VlmeshError(
            f"{output} answers another request for {name!r}: {cause}; choose another --output-file, "
            f"replace such answers ({len(earlier.changed)}) with --redo-changed, or start again with --overwrite"
        )
    if settings.output_file is None and 0 < earlier.tally.others == num_answers:
        raise VlmeshError(
            f"{output} holds the answers to another input; choose an --output-file, which may be this one, "
            "or start again with --overwrite"
        )


async def _answer(job: _Job, settings: BatchSettings, models: Models, earlier: Review, progress: Progress) -> None:
    def update_table() -> None:
        if job.table:
            job.table.update_if_due(job.results)

    async with Client(settings) as client:
        reader = Reader(Sender(client, settings, models), settings, models, job.schema)
        await Runner(reader, settings, earlier, job.results.add, progress).run(job.source(), update_table)


def _check_model_stayed(settings: BatchSettings, before: Models) -> None:
    try:
        after = Models(settings)
    except VlmeshError:
        return  # it was stopped after its last answer
    if before.have_changed(after):
        raise VlmeshError("the server's weights changed during the run; start again with --overwrite")
