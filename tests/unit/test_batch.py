"""`vlmesh batch` against a small server on loopback that echoes each request, or fails as it is told to."""

import base64
import itertools
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

from vlmesh.cli import batch, batch_sender
from vlmesh.cli.batch_lines import read_lines
from vlmesh.cli.batch_results import Results
from vlmesh.cli.batch_settings import BatchSettings
from vlmesh.common.errors import VlmeshError

OUTPUT = Path("out.jsonl")
HANG_UP = 0


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if (status := self.server.status(body)) != HANG_UP:
            self._reply(status, body if status == 200 else {"error": {"message": f"status {status}", "code": "no"}})

    def _reply(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(batch_sender, "FIRST_WAIT_S", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.bodies, server.status = [], lambda body: 200
        monkeypatch.setenv("VLMESH_URL", f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def line(name, prompt="hello", **changes):
    request = {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt}}
    return json.dumps(request | changes, ensure_ascii=False)


def write(*lines):
    Path("in.jsonl").write_text("\n".join(lines) + "\n", errors="surrogateescape")


def run(source="in.jsonl", **options):
    batch.run(BatchSettings(input=source, **{"output_file": OUTPUT, "concurrency": 1} | options))
    return rows()


def rows():
    return [json.loads(text) for text in OUTPUT.read_text().splitlines()]


def items(path, data):
    path.write_bytes(data)
    with path.open("rb") as file:
        return list(read_lines(file))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\n \r\n", "\n\ufeff"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    prompts = ["é\u2028猫\x85", "\U0001f600\r\n", "\u0a0a"]
    data = end.join(line(f"é{number}", prompt) for number, prompt in enumerate(prompts)).encode(encoding)
    read = [(item.custom_id, item.body) for item in items(tmp_path / "in", data)]
    assert read == [(f"é{number}", {"prompt": prompt}) for number, prompt in enumerate(prompts)]


_values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5) | st.just("/v1/completions"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
_requests = st.fixed_dictionaries({}, optional=dict.fromkeys(["custom_id", "method", "url", "body"], _values))


@hypothesis.given(st.binary(max_size=30) | _requests.map(lambda request: json.dumps(request).encode()))
def test_no_line_disturbs_its_neighbours(tmp_path_factory, junk):
    data = b"\n".join([line("the first").encode(), junk, line("the last").encode()])
    first, *between, last = items(tmp_path_factory.getbasetemp() / "junk.jsonl", data)
    assert first.body == last.body == {"prompt": "hello"}
    for item in between:
        assert (item.body is None) != (item.problem is None)
        assert json.loads(json.dumps(item.row(None, item.problem), allow_nan=False))["id"] == item.id


def test_each_bad_line_gets_a_row_and_a_mended_one_is_sent(server):
    bad = {
        '{"custom_id": "cut': "invalid_json_line",
        "[1]": "invalid_json_line",
        "[" * 5000: "invalid_json_line",
        line("latin", "caf\udce9"): "invalid_encoding",
        line(None): "invalid_custom_id",
        line("good", "other"): "duplicate_custom_id",
        line("get", method="GET"): "invalid_method",
        line("route", url="/tokenize"): "invalid_url",
        line("empty", body=None): "invalid_body",
        line("misplaced", max_tokens=5): "unknown_parameter",
        line("refused", "refuse"): "no",
    }
    server.status = lambda body: 400 if body["prompt"] == "refuse" else 200
    write(line("good", body={"prompt": "hello", "stream": True}), "", *bad)
    good, *errors = run()
    assert (good["error"], good["response"]["body"]) == (None, {"prompt": "hello", "model": "served"})
    assert [(row["error"]["line"], row["error"]["code"]) for row in errors] == list(enumerate(bad.values(), 3))
    assert len({row["id"] for row in errors}) == len(bad)
    assert run() == [good, *errors]

    server.bodies.clear()
    write(line("refused", "mended", body={"prompt": "mended", "model": "theirs"}), line("good"))
    assert [(row["custom_id"], row["error"]) for row in run(model="ours")] == [("good", None), ("refused", None)]
    assert server.bodies == [{"prompt": "mended", "model": "ours"}]


def test_results_cut_at_any_byte_are_resumed(server):
    write(line("a"), "bad", line("é"))
    run()
    whole = OUTPUT.read_bytes()
    first, error, last = whole.splitlines(keepends=True)
    for size, zeros in itertools.product(range(len(whole) + 1), (b"", b"\0\0")):
        OUTPUT.write_bytes(whole[:size] + zeros)
        kept = {name: row for name, row in (("a", first), ("é", last)) if row.strip() in whole[:size]}
        with Results(OUTPUT) as results:
            assert results.answered().keys() == kept.keys()
            results.start(overwrite=False)
        assert OUTPUT.read_bytes() == b"".join(kept.values())
    OUTPUT.write_bytes(whole[:-9])
    server.bodies.clear()
    run()
    assert (OUTPUT.read_bytes(), len(server.bodies)) == (first + error + last, 1)
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


def test_other_files_and_other_answers_are_left_alone(server):
    write(line("a"))
    run()
    answers = OUTPUT.read_bytes()
    write(line("a", "changed"))
    for content, cause in (
        (answers, "answers another request for 'a'"),
        (b"my notes", "line 1 of out.jsonl is not a result"),
        (answers.replace(b"_v1_", b"_v2_"), "not a result of this version"),
    ):
        OUTPUT.write_bytes(content)
        with pytest.raises(VlmeshError, match=cause):
            run()
        assert OUTPUT.read_bytes() == content
    assert [row["response"]["body"]["prompt"] for row in run(overwrite=True)] == ["changed"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": "nothing"}, "cannot read nothing"),
        ({"source": "~" + "x" * 300}, "name too long"),
        ({"source": "blank"}, "holds no request"),
        ({"source": "a.jpg"}, "is one picture"),
        ({"source": ".", "pattern": "*.png"}, "holds no file named"),
        ({"prompt": "what"}, "--prompt is for a folder"),
        ({"output_file": "in.jsonl", "overwrite": True}, "is the input itself"),
        ({"output_file": "."}, "must be a regular file"),
        ({"output_file": "nothing/out.jsonl"}, "cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(server, options, cause):
    write(line("a"))
    Path("blank").write_text("\ufeff\r\n")
    Path("a.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(VlmeshError, match=cause):
        run(**options)
    assert not server.bodies


def test_passing_failures_are_retried_and_others_are_not(server):
    statuses = iter([429, 503, HANG_UP, 200, 500, 503, 503, 503, 503, 200])
    server.status = lambda body: next(statuses)
    write(*map(line, "abcd"))
    assert [row["response"]["status_code"] for row in run(max_retries=3)] == [200, 500, 503, 200]


@pytest.mark.parametrize(("status", "cause", "num_rows"), [(401, "answered 401", 2), (503, "out of retries", 6)])
def test_a_server_that_stays_away_stops_the_run_and_the_next_one_finishes(server, status, cause, num_rows):
    server.status = lambda body: 200 if len(server.bodies) <= 2 else status
    write(*map(line, range(20)))
    with pytest.raises(VlmeshError, match=cause):
        run(max_retries=1)
    assert len(rows()) == num_rows
    server.status = lambda body: 200
    assert [(row["custom_id"], row["error"]) for row in run()] == [(number, None) for number in range(20)]


def test_as_many_requests_are_open_as_asked_and_no_more(server):
    together, open_ones, counts = threading.Barrier(3, timeout=30), set(), []

    def status(body):
        open_ones.add(body["prompt"])
        counts.append(len(open_ones))
        together.wait()
        open_ones.remove(body["prompt"])
        return 200

    server.status = status
    write(*(line(number, number) for number in range(12)))
    assert [row["error"] for row in run(concurrency=3, max_retries=0)] == [None] * 12
    assert max(counts) == 3


def test_a_folder_with_odd_names_and_files(server, capsys):
    names = ["a b.JPG", "-x.png", "~", "new\nline\x1b[31m.png", "猫.heic", "[red]", "sub/a b.JPG"]
    ids = {name: name for name in names} | {"caf\udce9.png": r"caf\xe9.png", r"caf\xe9.png": r"caf\\xe9.png"}
    for name in [*ids, ".DS_Store", "Thumbs.db", "__MACOSX/a.png", ".git/a.png"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(os.fsencode(name))
    Path("sub/loop").symlink_to("..")
    Path("gone\x1b.png").symlink_to("nothing")
    os.mkfifo("pipe")
    with open("film.mp4", "wb") as file:
        file.truncate(100 << 20)

    by_id = {row["custom_id"]: row for row in run(".", prompt="what", system="briefly", detail="low")}
    for name, cause in (("gone\x1b.png", "No such file"), ("pipe", "not a regular file"), ("film.mp4", "larger than")):
        assert cause in by_id.pop(name)["error"]["message"]
    assert by_id.keys() == set(ids.values())
    for name, custom_id in ids.items():
        system, turn = by_id[custom_id]["response"]["body"]["messages"]
        picture, question = turn["content"]
        assert base64.b64decode(picture["image_url"]["url"].partition(",")[2]) == os.fsencode(name)
        assert (system["content"], question["text"], picture["image_url"]["detail"]) == ("briefly", "what", "low")
    assert "\x1b" not in capsys.readouterr().err

    Path("later.png").write_bytes(b"later")
    server.bodies.clear()
    assert len(run(".", prompt="what", system="briefly", detail="low")) == len(ids) + 4
    assert len(server.bodies) == 1
    with pytest.raises(VlmeshError, match="have changed"):
        run(".", prompt="what", system="briefly", detail="high")
    assert [row["custom_id"] for row in run(".", pattern="*.jpg, *.gif", overwrite=True)] == ["a b.JPG", "sub/a b.JPG"]
