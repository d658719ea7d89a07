"""`vlmesh batch` against a small server on loopback that echoes each request, or fails as it is told to."""

import base64
import contextlib
import errno
import io
import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from PIL import Image

from support.batches import HANG_UP, OUTPUT, rows, run, run_with_failures
from support.paths import GOLDEN
from vlmesh.cli.batch import command as batch
from vlmesh.cli.batch import results as batch_results
from vlmesh.cli.batch.lines import read_lines
from vlmesh.cli.batch.results import Results
from vlmesh.cli.batch.settings import BatchSettings
from vlmesh.common.errors import VlmeshError

PNG = b"\x89PNG\r\n\x1a\n"
RELEASED = GOLDEN / "released"


def line(name, prompt="hello", **changes):
    request = {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt}}
    return json.dumps(request | changes, ensure_ascii=False)


def write(*lines):
    Path("in.jsonl").write_text("\n".join(lines) + "\n", errors="surrogateescape")


def put(name, content=b""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(PNG + content)


def uploads(server):
    urls = [body["messages"][-1]["content"][0]["image_url"]["url"] for body in server.bodies]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def as_long_as_the_prompt(body):
    length = min(len(body["prompt"]), body.get("max_tokens") or body.get("max_completion_tokens") or 99)
    choice = {"text": body["prompt"][:length], "finish_reason": "length" if length < len(body["prompt"]) else "stop"}
    return {"choices": [choice], "usage": {"completion_tokens": length}}


def texts():
    return sorted(row["response"]["body"]["choices"][0]["text"] for row in rows())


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
        row = item.row(item.id("0" * 16, []), None, item.problem)
        assert json.loads(json.dumps(row, allow_nan=False)) == row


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
    good, *errors = run_with_failures()
    assert (good["error"], good["response"]["body"]) == (None, {"prompt": "hello", "model": "served"})
    assert [(row["error"]["line"], row["error"]["code"]) for row in errors] == list(enumerate(bad.values(), 3))
    assert len({row["id"] for row in errors}) == len(bad)
    assert run_with_failures() == [good, *errors]

    server.bodies.clear()
    write(line("refused", "mended", body={"prompt": "mended", "model": "theirs"}), line("good"))
    assert [(row["custom_id"], row["error"]) for row in run(model="served")] == [("good", None), ("refused", None)]
    assert server.bodies == [{"prompt": "mended", "model": "served"}]


def test_results_cut_at_any_byte_are_resumed(server):
    write(line("a"), "bad", line("é"))
    run_with_failures()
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
    run_with_failures()
    assert (OUTPUT.read_bytes(), len(server.bodies)) == (first + error + last, 1)
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"[{line('a')}, {line('b')}]", "is a JSON array"),
        (f"\ufeff\r\n[\r\n{line('a')},\r\n{line('b')}\r\n]", "is a JSON array"),
        (json.dumps(json.loads(line("a")), indent=2), "is JSON that is spread over several lines"),
        ("custom_id,prompt\na,hello\nb,hello", "is a CSV table"),
        ('"custom_id";"body"\na;"{""prompt"": 1}"', "is a CSV table"),
        ("custom_id\tprompt\na\thello", "is a CSV table"),
        ("PK\3\4\udcff,", "is not text"),
        ("What is this?\nAnd this?", "has no line that is a JSON object"),
    ],
)
def test_a_file_of_another_format_gets_one_message(server, content, cause):
    write(content)
    with pytest.raises(VlmeshError, match=f"in.jsonl {cause}"):
        run()
    assert (os.listdir(), server.bodies) == (["in.jsonl"], [])


def test_a_bad_first_line_alone_is_no_other_format(server):
    write("custom_id,prompt", line("a"))
    assert [bool(row["error"]) for row in run_with_failures()] == [True, False]


@pytest.fixture
def nearly_full_disk(server, monkeypatch):
    """Results with errors here and there, on a disk with room for a few more rows."""
    write(*(line(number, number) for number in range(30)))
    server.status = lambda body: 200 if body["prompt"] % 14 else 400
    run_with_failures()
    server.status, server.bodies = lambda body: 200, []
    room, append = sum(map(os.path.getsize, os.listdir())) + 1500, batch_results._append

    def append_if_it_fits(file, text):
        if sum(map(os.path.getsize, os.listdir())) + len(text) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(file, text)

    monkeypatch.setattr(batch_results, "_append", append_if_it_fits)


def test_a_nearly_full_disk_is_enough_to_resume(server, nearly_full_disk):
    assert sorted((row["custom_id"], row["error"]) for row in run()) == [(number, None) for number in range(30)]
    assert [body["prompt"] for body in server.bodies] == [0, 14, 28]
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


def test_a_kill_while_rows_are_removed_in_place_loses_no_answer(server, nearly_full_disk, monkeypatch):
    states, pwrite = [], os.pwrite

    def in_two_halves(descriptor, data, offset):
        for size in (len(data) // 2, len(data)):
            pwrite(descriptor, data[:size], offset)
            states.append(OUTPUT.read_bytes())
        return len(data)

    monkeypatch.setattr(os, "pwrite", in_two_halves)
    run()
    assert len(set(states)) > 10
    for state in set(states):
        OUTPUT.write_bytes(state)
        Path(".out.jsonl.draft").write_bytes(state[:99])
        assert sorted(row["custom_id"] for row in run()) == list(range(30))
        assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]
    assert {body["prompt"] for body in server.bodies} == {0, 14, 28}


def test_other_files_and_other_answers_are_left_alone(server):
    write(line("a"))
    run()
    answers = OUTPUT.read_bytes()
    write(line("a", "changed"))
    for content, cause in (
        (answers, "answers another request for 'a'"),
        (b"my notes", "line 1 of out.jsonl is not a result"),
        (answers.replace(b"_v2_", b"_v3_"), "not a result of this version"),
        (answers.replace(b'"error"', b'"row_version": 2, "error"'), "not a result of this version"),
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
        ({"source": ".", "pattern": "*.png"}, "holds no picture, document or video named"),
        ({"prompt": "what"}, "--prompt is for a folder"),
        ({"output_file": "in.jsonl", "overwrite": True}, "is the input itself"),
        ({"serve": "a/model", "model": "other"}, "either --serve or --model"),
        ({"serve": "a/model", "serve_flags": "--max-model-length 5"}, "did you mean --max-model-len"),
        ({"serve": "a/model", "serve_flags": "--dtype 'auto"}, "no closing quotation"),
        ({"output_file": "."}, "must be a regular file"),
        ({"output_file": "nothing/out.jsonl"}, "cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(server, options, cause):
    write(line("a"))
    Path("blank").write_text("\ufeff\r\n")
    with pytest.raises(VlmeshError, match=cause):
        run(**options)
    assert not server.bodies


def test_passing_failures_are_retried_and_others_are_not(server):
    statuses = iter([429, 503, HANG_UP, 200, 500, 503, 503, 503, 503, 200])
    server.status = lambda body: next(statuses)
    write(*map(line, "abcd"))
    assert [row["response"]["status_code"] for row in run_with_failures(max_retries=3)] == [200, 500, 503, 200]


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
        put(name, os.fsencode(name))
    Path("sub/loop").symlink_to("..")
    Path("gone\x1b.png").symlink_to("nothing")
    os.mkfifo("pipe")
    Path("circle").symlink_to("circle")
    put("huge.png")
    os.truncate("huge.png", 100 << 20)

    by_id = {row["custom_id"]: row for row in run_with_failures(".", prompt="what", system="briefly", detail="low")}
    for name, cause in (("gone\x1b.png", "No such file"), ("circle", "links"), ("huge.png", "larger than")):
        assert cause in by_id.pop(name)["error"]["message"]
    assert by_id.keys() == set(ids.values())
    for name, custom_id in ids.items():
        system, turn = by_id[custom_id]["response"]["body"]["messages"]
        picture, question = turn["content"]
        assert base64.b64decode(picture["image_url"]["url"].partition(",")[2]) == PNG + os.fsencode(name)
        assert (system["content"], question["text"], picture["image_url"]["detail"]) == ("briefly", "what", "low")
    assert "\x1b" not in capsys.readouterr().err

    put("later.png")
    server.bodies.clear()
    assert len(run_with_failures(".", prompt="what", system="briefly", detail="low")) == len(ids) + 4
    assert len(server.bodies) == 1
    with pytest.raises(VlmeshError, match="have changed"):
        run(".", prompt="what", system="briefly", detail="high")
    assert [row["custom_id"] for row in run(".", pattern="*.jpg, *.gif", overwrite=True)] == ["a b.JPG", "sub/a b.JPG"]


def test_a_replaced_picture_does_not_keep_its_answer(server):
    put("scans/a.png", b"old")
    put("scans/b.png", b"same")
    before, status = run("scans"), os.stat("scans/a.png")
    put("scans/a.png", b"new")
    os.utime("scans/a.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    server.bodies.clear()
    with pytest.raises(VlmeshError, match=r"another request for 'a\.png': the file"):
        run("scans")
    assert rows() == before
    kept, redone = run("scans", redo_changed=True)
    assert (kept, redone["custom_id"], uploads(server)) == (before[1], "a.png", [PNG + b"new"])
    assert run("scans") == [kept, redone]


def test_a_picture_that_a_line_names_is_checked_if_it_can_be_read(server, capsys):
    put("a b.png", b"old")
    urls = {"file": Path("a b.png").absolute().as_uri(), "web": f"http://127.0.0.1:{server.server_port}/a.png"}
    bodies = {name: {"messages": [{"content": [{"image_url": {"url": url}}]}]} for name, url in urls.items()}
    write(*(line(name, body=body) for name, body in bodies.items()))
    assert run() == run()
    put("a b.png", b"new")
    with pytest.raises(VlmeshError, match="another request for 'file'"):
        run()
    assert "2 from an earlier run, 1 of them unchecked" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["flag", "name", "revision", "root"])
def test_another_models_answers_are_not_taken(server, change):
    write(line("a"))
    if change == "root":
        server.model = {"id": "served", "root": "org/small"}
    before = run()
    assert run(model="served") == before
    server.model |= {"name": {"id": "other"}, "root": {"root": "org/large"}}.get(change, {})
    server.revision = "2" if change == "revision" else "1"
    with pytest.raises(VlmeshError, match="another model"):
        run(model="other" if change == "flag" else None)
    assert (rows(), len(server.bodies)) == (before, 1)


def test_an_adapters_answers_are_taken_only_for_the_same_files(server):
    write(line("a"))
    server.adapters = [{"name": "x", "digest": "1"}, {"name": "y", "digest": "1"}]
    server.status = lambda body: server.adapters[1].update(digest="2") or 200
    assert run(model="x") == run(model="x")
    server.adapters[0]["digest"] = "2"
    for model in (None, "x", "y"):
        with pytest.raises(VlmeshError, match="another model"):
            run(model=model)
    assert [body["model"] for body in server.bodies] == ["x"]


def test_weights_that_change_during_a_run_fail_it(server):
    server.status = lambda body: setattr(server, "revision", "2") or 200
    write(line("a"))
    with pytest.raises(VlmeshError, match="weights changed"):
        run()


@pytest.mark.parametrize(("name", "cause"), [("1.png", "another request"), ("2.png", "another input")])
def test_two_folders_of_one_name_do_not_share_results(server, name, cause):
    put("jan/scans/1.png", b"jan")
    put(f"feb/scans/{name}", b"feb")
    batch.run(BatchSettings(input="jan/scans"))
    before = Path("scans.results.jsonl").read_bytes()
    with pytest.raises(VlmeshError, match=cause):
        batch.run(BatchSettings(input="feb/scans"))
    assert Path("scans.results.jsonl").read_bytes() == before


def test_a_named_results_file_collects_several_inputs(server, capsys):
    put("jan/1.png")
    put("feb/2.png")
    run("jan")
    assert [row["custom_id"] for row in run("feb")] == ["1.png", "2.png"]
    assert "1 kept whose line, file or page is not" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens"])
def test_answers_cut_short_are_counted_apart_and_redone_with_a_higher_limit(server, capsys, key):
    def run_with(limit):
        write(*(line(text, body={"prompt": text} | ({key: limit} if limit else {})) for text in ("a", "bbb", "ccccc")))
        server.bodies.clear()
        run()
        return [body["prompt"] for body in server.bodies]

    server.answer = as_long_as_the_prompt
    run_with(2)
    assert "1 of 3 answered, 2 cut short, 0 failed" in capsys.readouterr().err
    assert run_with(2) == []
    assert "1 of 3 answered, 2 cut short, 0 failed (3 from an earlier run)" in capsys.readouterr().err
    assert (run_with(4), texts()) == (["bbb", "ccccc"], ["a", "bbb", "cccc"])
    assert (run_with(None), texts()) == (["ccccc"], ["a", "bbb", "ccccc"])
    assert run_with(5) == []
    with pytest.raises(VlmeshError, match="'ccccc': it was given under a higher limit"):
        run_with(4)


def test_a_short_answer_stays_until_a_longer_one_is_there(server):
    server.answer = as_long_as_the_prompt
    write(line("a", body={"prompt": "abc", "max_tokens": 1}))
    run()
    short = OUTPUT.read_bytes()
    write(line("a", body={"prompt": "abc", "max_tokens": 2}))
    server.status = lambda body: 400
    run_with_failures()
    assert OUTPUT.read_bytes() == short
    server.status = lambda body: 200
    run()
    OUTPUT.write_bytes(short + OUTPUT.read_bytes())  # as a kill leaves it
    server.bodies.clear()
    run()
    assert (texts(), server.bodies) == (["ab"], [])


def test_an_answer_that_the_server_aborted_is_an_error(server):
    server.answer = lambda body: {"choices": [{"text": "hal", "finish_reason": "abort"}]}
    write(line("a"))
    assert [row["error"]["code"] for row in run_with_failures()] == ["unfinished"]


def test_only_pictures_inside_the_folder_leave_the_machine(server, capsys):
    for name in ("scans/a.png", "scans/named.txt", "scans/.hidden.png", "scans-private/b.png"):
        put(name, name.encode())
    Path("scans/contract.txt").write_text("BMW agrees")
    Path("scans/contract.png").write_text("GIFT deed")
    os.mkfifo("scans/pipe.png")
    links = {"out.png": "../scans-private/b.png", "out": "../scans-private", "chain.png": "out.png", "up": ".."}
    for name, target in (links | {"in.png": "../scans/a.png"}).items():
        Path("scans", name).symlink_to(target)
    Path("shortcut").symlink_to("scans")
    failed = {row["custom_id"]: bool(row["error"]) for row in run_with_failures("shortcut")}
    assert failed == {"a.png": False, "contract.png": True, "in.png": False, "named.txt": False, "pipe.png": True}
    assert uploads(server) == [PNG + b"scans/a.png", PNG + b"scans/a.png", PNG + b"scans/named.txt"]
    said = capsys.readouterr().err
    assert "3 of 5 answered, 2 failed, 6 skipped" in said
    assert "skipped 4 (a link out of the folder): chain.png, out, out.png, up" in said


@pytest.mark.parametrize(("name", "content"), [("c.jpg", b""), ("c.JP2", b"\0\0\0\x0cjP  "), ("c.webp", b"<html>")])
def test_a_picture_that_the_server_cannot_read_fails_the_run_unsent_until_it_is_mended(server, name, content):
    put("scans/a.png")
    Path("scans/notes.txt").write_text("no picture")
    Path("scans", name).write_bytes(content)
    good, bad = run_with_failures("scans")
    assert (bad["custom_id"], bad["response"], bad["error"]["code"]) == (name, None, "unreadable_file")
    assert uploads(server) == [PNG]
    assert run("scans", pattern="*.png") == [good]
    put(f"scans/{name}", b"mended")
    assert [(row["custom_id"], row["error"]) for row in run("scans")] == [("a.png", None), (name, None)]


def test_a_file_that_is_exchanged_during_the_run_is_not_sent(server):
    def exchange(body):
        Path("scans/b.png").write_text("a contract")
        Path("scans/c.png").unlink()
        Path("scans/c.png").symlink_to("../private.png")
        return 200

    for name in ("scans/a.png", "scans/b.png", "scans/c.png", "private.png"):
        put(name, name.encode())
    server.status = exchange
    with contextlib.suppress(VlmeshError):
        run("scans")
    assert uploads(server) == [PNG + b"scans/a.png"]
    assert [bool(row["error"]) for row in rows()] == [False, True, True]


def test_every_format_that_the_encoder_reads_is_sent_as_what_it_is(server):
    from vlmesh.vision_encoder.pictures.formats import FORMATS

    os.mkdir("all")
    for name in FORMATS:
        data = io.BytesIO((RELEASED.parent / "heic/plain.heic").read_bytes() if name == "HEIF" else b"")
        if name != "HEIF":
            Image.new("RGB", (8, 8)).save(data, name)
        Path("all", name.lower().replace("heif", "heic")).write_bytes(data.getvalue())
    assert len(run("all")) == len(FORMATS)
    for row in rows():
        url = row["response"]["body"]["messages"][0]["content"][0]["image_url"]["url"]
        assert url.startswith(f"data:image/{row['custom_id']};")


def test_one_failed_request_fails_the_run(server):
    server.status = lambda body: 200 if body["prompt"] else 400
    write(line("a"), line("b", ""), line("c"), line("d"))
    with pytest.raises(VlmeshError, match="1 of 4 requests failed"):
        run()
    assert len(rows()) == 4


def test_no_row_holds_the_password_of_the_url(server, capsys):
    server.status = lambda body: HANG_UP
    write(line("a"))
    with pytest.raises(VlmeshError):
        run(url=f"http://me:hunter2@127.0.0.1:{server.server_port}", max_retries=0)
    assert "hunter2" not in OUTPUT.read_text() + capsys.readouterr().err
    assert "http://***@127.0.0.1" in rows()[0]["error"]["message"]


@pytest.mark.parametrize(
    ("source", "options"), [("scans", {"prompt": "what", "max_tokens": 4, "detail": "low"}), ("requests.jsonl", {})]
)
def test_results_that_the_release_wrote_are_resumed_whole(server, capsys, source, options):
    def resume():
        with contextlib.nullcontext() if source == "scans" else pytest.raises(VlmeshError, match="1 of 5 requests"):
            run(source, **options)
        return OUTPUT.read_bytes().splitlines(keepends=True)

    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    stored = Path(Path(source).stem + ".results.jsonl").read_bytes().splitlines(keepends=True)
    answers = [text for text in stored if not json.loads(text)["error"]]
    OUTPUT.write_bytes(b"".join(stored))
    assert resume()[:3] == answers
    assert [body["model"] for body in server.bodies] == ([] if source == "scans" else ["other"])
    assert "3 from an earlier run, 3 of them unchecked" in capsys.readouterr().err

    OUTPUT.write_bytes(b"".join(answers)[:-40])
    *kept, redone = resume()[:3]
    assert (kept, json.loads(redone)["custom_id"]) == (answers[:2], json.loads(answers[2])["custom_id"])
    assert resume()[:3] == [*kept, redone]
    assert "2 of them unchecked" in capsys.readouterr().err


def test_a_released_answer_to_another_prompt_is_not_taken(server):
    shutil.copy(RELEASED / "scans.results.jsonl", OUTPUT)
    with pytest.raises(VlmeshError, match="have changed"):
        run(RELEASED / "scans", prompt="why", max_tokens=4, detail="low")


def test_ids_stay_as_they_are_stored(server):
    with (RELEASED / "requests.jsonl").open("rb") as file:
        assert str(next(read_lines(file)).first_version_id) == "batch_req_v1_21392af7e1582ce729c90d13c44b96d2"
    write(line("é"))
    put("scans/a.png")
    run()
    assert [row["id"] for row in run("scans", max_tokens=4)] == [
        "batch_req_v2_f79b2dab83ca8cb7478698978794289d_f8fb1167686e8829",
        "batch_req_v2_80b9b735c18ce3bcddbe50af14a61209_f8fb1167686e8829_4",
    ]
