"""SmolVLM with default settings: the time to the first token, and what a stream of new images costs text streams."""

import asyncio
import base64
import itertools
import time

from PIL import Image, ImageDraw, ImageFont

from support.mesh import SMOLVLM, serve
from support.pictures import file_bytes, noise, user
from vlmesh import kernels

from . import contestants
from .figures import Figure, in_turns
from .load import Json, Server, Trace, new_prompt, wait
from .report import Section

QUESTION = "What is in this picture?"
NUM_STREAMS, WINDOW_S = 4, 3.0
A4, DPI, POINTS, PAGE_TILES = (1654, 2339), 200, 8, 13
HELD_TO_AVX2 = {
    kernels.VARIABLE: "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}

_seeds = itertools.count()


def _photo() -> bytes:
    return file_bytes(noise(512, 512, seed=next(_seeds)), "JPEG")


def _page() -> bytes:
    """Small type from margin to margin, so that no two tiles are equal."""
    page, margin = Image.new("L", A4, 245), DPI // 2
    font = ImageFont.load_default(POINTS * DPI / 72)
    for top in range(margin, A4[1] - margin, int(1.3 * font.size)):
        ImageDraw.Draw(page).text((margin, top), new_prompt(16), 20, font)
    return file_bytes(page, "JPEG", quality=85)


def _chat(picture: bytes, detail: str, question: str = QUESTION) -> Json:
    return {"messages": [user(picture, question, detail=detail)], "max_tokens": 1, "return_token_ids": True}


async def _beside_a_page(server: Server) -> float:
    """The first token about one tile that comes while a page is encoded."""
    photo, page = _chat(_photo(), "low"), asyncio.create_task(server.ask(_chat(_page(), "auto")))
    await asyncio.sleep(1)
    trace = await server.ask(photo)
    page.cancel()
    await asyncio.wait([page])
    await server.ask(_chat(_photo(), "low"))  # until the encoder is idle again
    return trace.first_token_s


async def _stream_rate(server: Server, beside_images: bool) -> float:
    """Tokens per second of some streams, in a window for the whole of which the encoder has an image in line."""

    async def send_images() -> None:
        while True:
            await server.ask(_chat(_photo(), "low"))

    traces = [Trace(0) for _ in range(NUM_STREAMS)]
    body = {"max_tokens": 4000, "temperature": 1, "return_token_ids": True}
    tasks = [asyncio.create_task(server.ask(body | {"prompt": new_prompt(8)}, trace)) for trace in traces]
    while not all(trace.arrivals for trace in traces):  # noqa: ASYNC110 (they have no event to wait for)
        await asyncio.sleep(0.05)
    tasks += [asyncio.create_task(send_images()) for _ in range(2 * beside_images)]
    await asyncio.sleep(0.2)
    start = time.perf_counter()
    await asyncio.sleep(WINDOW_S)
    rate = sum(arrival > start for trace in traces for arrival in trace.arrivals) / (time.perf_counter() - start)
    assert not any(task.done() for task in tasks), "a stream ended inside the window"
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await server.ask(_chat(_photo(), "low"))  # until the encoder is idle again
    return rate


def _measure(rounds: int, env: dict[str, str]) -> dict[str, Figure]:
    """What has no peer is measured only at the CPU's best."""
    with contestants.transformers(SMOLVLM, env) as peer, serve(SMOLVLM, "--log-level warning", env) as api:
        ours, pages = contestants.client_of(api), []

        def new_page() -> float:
            pages.append(_page())
            before = api.metric("vision-encoder", "vlmesh_encoder_tiles_total")
            seconds = ours.one(_chat(pages[-1], "auto")).first_token_s
            assert api.metric("vision-encoder", "vlmesh_encoder_tiles_total") == before + PAGE_TILES
            return seconds

        def peers(picture: bytes, detail: str) -> float:
            return peer(picture=base64.b64encode(picture).decode(), question=QUESTION, detail=detail)

        cases = {
            "tile": lambda: ours.one(_chat(_photo(), "low")).first_token_s,
            "peer tile": lambda: peers(_photo(), "low"),
        }
        in_turns(0, cases)  # only these warm up, since transformers may take half a minute for a page
        cases |= {"page": new_page, "peer page": lambda: peers(_page(), "auto")}
        if not env:
            cases |= {
                "repeated": lambda: ours.one(_chat(pages[-1], "auto", new_prompt(6))).first_token_s,
                "behind": lambda: wait(_beside_a_page(ours)),
                "alone": lambda: wait(_stream_rate(ours, beside_images=False)),
                "beside": lambda: wait(_stream_rate(ours, beside_images=True)),
            }
        return in_turns(rounds, cases, warm_up=False)


def run(rounds: int) -> Section:
    best, sets = _measure(rounds, {}), kernels.instruction_sets()
    cases = {"AVX2, the CPU's best" if sets[0] == "avx2" else "The CPU's best": best}
    if "avx2" in sets[1:]:
        cases["Held to AVX2"] = _measure(rounds, HELD_TO_AVX2)
    section = Section()
    table = section.table("First token, s", "Instructions", "vlmesh", "transformers", "transformers / vlmesh")
    for case, figures in cases.items():
        for name, key in ("A new picture, one tile", "tile"), (f"A new A4 scan, {PAGE_TILES} tiles", "page"):
            ours, theirs = figures[key], figures[f"peer {key}"]
            table.append([name, case, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}"])
    section.table("First token, s", "vlmesh").extend(
        [
            ["The same scan, a new question", f"{best['repeated']:.2f}"],
            ["One tile, a second after another client's scan", f"{best['behind']:.2f}"],
        ]
    )
    alone, beside = best["alone"], best["beside"]
    section.table("", "Alone", "Beside new images", "Share kept").append(
        [f"{NUM_STREAMS} text streams, tokens/s", f"{alone:.0f}", f"{beside:.0f}", f"{beside / alone:.2f}"]
    )
    return section
