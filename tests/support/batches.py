"""Runs of `vlmesh batch`, and a server on loopback for them that echoes each request or does as it is told."""

import base64
import csv
import io
import json
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pypdfium2
import pytest
from PIL import Image, ImageSequence

from vlmesh.cli.batch import command as batch
from vlmesh.cli.batch.settings import BatchSettings
from vlmesh.common.errors import VlmeshError
from vlmesh.common.page_ranges import page_ranges

from .documents import marked_page, pdf, several, stream

OUTPUT, TABLE = Path("out.jsonl"), Path("out.csv")
HANG_UP = 0

_PDFIUM = threading.Lock()


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        models = {"data": [self.server.model]}
        mesh = {"revision": self.server.revision, "adapters": self.server.adapters}
        self._reply(200, mesh if self.path == "/v1/mesh" else models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/inspect":
            self._reply(*self.server.inspect(body))
            return
        self.server.bodies.append(body)
        if (status := self.server.status(body)) != HANG_UP:
            error = {"error": {"message": f"status {status}", "code": "no"} | self.server.error}
            self._reply(status, self.server.answer(body) if status == 200 else error)

    def _reply(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass


def run(source="in.jsonl", **options):
    batch.run(BatchSettings(input=source, **{"output_file": OUTPUT, "concurrency": 1} | options))
    return rows()


def run_with_failures(*arguments, **options):
    with pytest.raises(VlmeshError, match="requests failed"):
        run(*arguments, **options)
    return rows()


def rows():
    return [json.loads(text) for text in OUTPUT.read_text().splitlines()]


def tabulate(source="in", **options):
    batch.run(BatchSettings(input=source, **{"output_file": TABLE, "concurrency": 1} | options))
    return lines()


def lines(delimiter=",", encoding="utf-8-sig", path=TABLE):
    with path.open(encoding=encoding, newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def save(name, numbers, padding=0):
    """A PDF or a TIFF in the folder `in`, each of whose pages is as wide as its number says."""
    Path("in").mkdir(exist_ok=True)
    if name.endswith(".pdf"):
        data = pdf(*(marked_page(100 + number) for number in numbers), objects=[stream(" " * padding)])
    else:
        data = several("TIFF", *(Image.new("L", (100 + number, 8)) for number in numbers)) + bytes(padding)
    Path("in", name).write_bytes(data)


def bytes_of(file):
    return base64.b64decode(file["file_data"].partition(",")[2])


def numbers_in(file):
    """Of all its pages."""
    if (data := bytes_of(file)).startswith(b"%PDF"):
        with _PDFIUM, pypdfium2.PdfDocument(data) as document:
            return [round(document.get_page_size(index)[0]) - 100 for index in range(len(document))]
    return [page.width - 100 for page in ImageSequence.Iterator(Image.open(io.BytesIO(data)))]


def file_of(body):
    return body["messages"][-1]["content"][0].get("file")


def shown(body):
    """The numbers of the pages that a model would see."""
    if not (file := file_of(body)):
        return []
    numbers = numbers_in(file)
    return [n for first, last in page_ranges(file.get("pages", "1-")) for n in numbers[first - 1 : last or None]]


def inspected(body):
    """Three pages fit a request."""
    try:
        num_pages = len(numbers_in(body["file"]))
    except pypdfium2.PdfiumError:
        return 400, {"error": {"message": "file: the PDF is damaged", "type": "invalid_request_error"}}
    return 200, {"num_pages": num_pages, "pages": [{"num_tokens": 250}], "max_model_len": 1000, "max_pages": 99}


def completion(content, reason="stop", logprobs=None):
    text = content if isinstance(content, str) else json.dumps(content)
    choice = {"message": {"content": text}, "finish_reason": reason, "logprobs": logprobs}
    return {"choices": [choice], "usage": {"prompt_tokens": 2, "completion_tokens": 1, "total_tokens": 3}}
