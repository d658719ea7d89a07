"""The core of a gateway's HTTP API. Its mesh must serve."""

import json
from typing import Any

import httpx2

from ..common import local_key
from .checks import BlockedError, Checks, expect, expect_equal, skip_unless

_ASK = {"prompt": [10, 11, 12], "max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}

CHECKS = Checks[httpx2.AsyncClient]()
WITHOUT_A_MESH = Checks[httpx2.AsyncClient]()


def body_of(response: httpx2.Response, status: int = 200) -> Any:
    expect(response.status_code == status, f"status {response.status_code}, not {status}: {response.text[:200]}")
    return response.json() if response.content else None


async def find_key(http: httpx2.AsyncClient) -> None:
    """Takes the generated key of a gateway on this machine, if none was given."""
    is_closed = "Authorization" not in http.headers and (await http.get("/v1/models")).status_code == 401
    if is_closed and (key := local_key.find(http.base_url.host, http.base_url.port or 80)):
        http.headers["Authorization"] = f"Bearer {key}"


@WITHOUT_A_MESH.add("GET /health", "503 while no request can be served, though /live says 200")
async def _is_not_ready(http: httpx2.AsyncClient) -> None:
    statuses = [(await http.get(path)).status_code for path in ("/health", "/live")]
    expect_equal("their statuses", statuses, [503, 200])


@CHECKS.add("GET /health", "200 if a request can be served, as is /live, both without a key")
async def _is_ready(http: httpx2.AsyncClient) -> None:
    for path in ("/live", "/health"):
        if (response := await http.get(path, headers={"Authorization": ""})).status_code != 200:
            raise BlockedError(f"{path} has status {response.status_code}: {response.text[:200]}")


@CHECKS.add("GET /v1/models", "it lists the model and its adapters, and a request for another gets 404")
async def _models(http: httpx2.AsyncClient) -> None:
    await find_key(http)
    if (response := await http.get("/v1/models")).status_code == 401:
        raise BlockedError("status 401; set VLMESH_API_KEY")
    first, *others = body_of(response)["data"]
    for name in (first["id"], *(model["id"] for model in others if model.get("parent"))):
        answer = body_of(await http.post("/v1/completions", json=_ASK | {"model": name}))
        expect_equal("the model", answer["model"], name)
    body_of(await http.post("/v1/completions", json=_ASK | {"model": f"not-{first['id']}"}), 404)


@CHECKS.add("GET /v1/models", "with a key set, a request without it gets 401")
async def _needs_key(http: httpx2.AsyncClient) -> None:
    skip_unless("Authorization" in http.headers, "it needs VLMESH_API_KEY")
    body_of(await http.get("/v1/models", headers={"Authorization": ""}), 401)


@CHECKS.add("GET /v1/mesh", "it lists the members, each with role, state, pid and address")
async def _mesh(http: httpx2.AsyncClient) -> None:
    members = body_of(await http.get("/v1/mesh"))["members"]
    expect(all({"role", "state", "pid", "address"} <= member.keys() for member in members), "a member lacks one")
    expect({"gateway", "scheduler", "llm-stage"} <= {member["role"] for member in members}, "a role is missing")


@CHECKS.add("POST /v1/completions", "it gives `n` choices of `max_tokens` tokens, and counts usage")
async def _completes(http: httpx2.AsyncClient) -> None:
    body = body_of(await http.post("/v1/completions", json=_ASK | {"n": 2}))
    choices = [(choice["index"], len(choice["token_ids"]), choice["finish_reason"]) for choice in body["choices"]]
    expect_equal("index, tokens and finish reason", choices, [(0, 6, "length"), (1, 6, "length")])
    counts = [body["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    expect_equal("the usage", counts, [3, 12, 15])


@CHECKS.add("POST /v1/completions", "a stream is server-sent events with the same answer, and ends with [DONE]")
async def _streams(http: httpx2.AsyncClient) -> None:
    (whole,) = body_of(await http.post("/v1/completions", json=_ASK))["choices"]
    response = await http.post("/v1/completions", json=_ASK | {"stream": True})
    expect_equal("the type", response.headers["content-type"].partition(";")[0], "text/event-stream")
    *events, last = [line[6:] for line in response.content.split(b"\n") if line.startswith(b"data: ")]
    expect_equal("the last event", last.strip(), b"[DONE]")
    pieces = [choice for event in events for choice in json.loads(event)["choices"]]
    expect_equal("the tokens", [token for piece in pieces for token in piece["token_ids"]], whole["token_ids"])
    expect_equal("the text", "".join(piece["text"] for piece in pieces), whole["text"])


@CHECKS.add("POST /v1/chat/completions", "the assistant answers")
async def _chats(http: httpx2.AsyncClient) -> None:
    response = await http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
    )
    skip_unless(response.status_code != 400, f"it takes no chats: {response.text[:200]}")
    message = body_of(response)["choices"][0]["message"]
    expect(message["role"] == "assistant" and isinstance(message["content"], str), f"the message is {message}")


@CHECKS.add("POST /v1/completions", "a bad request gets 400, with OpenAI's error body")
async def _refuses(http: httpx2.AsyncClient) -> None:
    for content in ("{", "{}", json.dumps(_ASK | {"temperature": -1})):
        response = await http.post("/v1/completions", content=content, headers={"Content-Type": "application/json"})
        expect(body_of(response, 400)["error"]["message"], "the error has no message")
