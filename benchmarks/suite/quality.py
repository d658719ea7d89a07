"""What the lossy options cost in answers. Nothing here is timed, so one round is enough."""

import math
import random
import statistics

from PIL import Image, ImageDraw, ImageFont

from support.mesh import SMOLLM, SMOLVLM, Api, serve, together
from support.pictures import user

from .load import manual
from .report import Section

NUM_TOKENS, WINDOW = 10_000, 1000
NUM_PAGES = 50
PAGE_SIZE = (1024, 384)  # the publisher cuts it into 9 tiles

FLOAT32 = "--dtype float32"
INT8, OPENVINO_INT8, INT4 = "--quantization int8", "--quantization int8 --backend openvino", "--quantization int4"

_NAMES = "Alice Bruno Chen Dara Elena Farid Greta Hugo Imani Jonas Keiko Liam Marta Noor Oscar Priya"
_CITIES = "Berlin Cairo Denver Dublin Lima Lisbon Madrid Nairobi Osaka Oslo Perth Quito Seoul Toronto"


def _perplexity(flags: str) -> float:
    ids = manual()[:NUM_TOKENS]
    with serve(SMOLLM, f"{flags} --pipeline-parallel-size 1 --log-level warning") as api:
        windows = [ids[start : start + WINDOW] for start in range(0, NUM_TOKENS, WINDOW)]
        reply = api.post("/v1/completions", prompt=windows, max_tokens=0, echo=True, logprobs=0)
    logprobs = [value for choice in reply["choices"] for value in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-statistics.fmean(logprobs))


def perplexity(rounds: int) -> Section:
    all_flags = FLOAT32, "", "--kv-cache-dtype int8", INT8, OPENVINO_INT8, INT4, f"{INT4} --backend torch"
    values = {flags: _perplexity(flags) for flags in all_flags}
    section = Section()
    table = section.table("Flags", "Perplexity", "Against float32")
    for flags, value in values.items():
        rise = value / values[FLOAT32] - 1
        table.append([f"`{flags}`" if flags else "none", f"{value:.3f}", f"{rise:+.1%}" if flags != FLOAT32 else ""])
    return section


def _page(number: int) -> tuple[Image.Image, str, str]:
    """A delivery note, a question about one of its lines, and the answer. The type is 14 to 32 pixels high."""
    rng = random.Random(number)
    lines = {
        "customer": rng.choice(_NAMES.split()),
        "city": rng.choice(_CITIES.split()),
        "order number": str(rng.randrange(10_000, 100_000)),
        "quantity": str(rng.randrange(11, 100)),
        "room": str(rng.randrange(101, 1000)),
    }
    page, size = Image.new("RGB", PAGE_SIZE, "white"), rng.randint(14, 32)
    text = "DELIVERY NOTE\n" + "\n".join(f"{name.capitalize()}: {value}" for name, value in lines.items())
    corner = rng.randint(20, 600), rng.randint(10, 60)
    ImageDraw.Draw(page).multiline_text(corner, text, "black", ImageFont.load_default(size), spacing=size // 2)
    name = rng.choice(list(lines))
    return page, f"What is the {name}?" if name != "customer" else "Who is the customer?", lines[name]


def _score(api: Api, detail: str) -> int:
    def is_right(number: int) -> bool:
        page, question, answer = _page(number)
        reply = api.chat([user(page, question, detail=detail)], max_tokens=16, ignore_eos=False)
        return answer.lower() in reply["choices"][0]["message"]["content"].lower()

    # Two clients, so that the encoder never waits for an answer.
    return sum(together(*(lambda s=start: sum(map(is_right, range(s, NUM_PAGES, 2))) for start in (0, 1))))


def pages(rounds: int) -> Section:
    scores = {}
    for flags in (FLOAT32, "", INT8, OPENVINO_INT8, INT4):
        with serve(SMOLVLM, f"{flags} --pipeline-parallel-size 1 --log-level warning") as api:
            for detail in ("low", "auto") if flags == INT8 else ("low",):
                scores[flags, detail] = _score(api, detail)
    section, tiles = Section(), {"low": "1", "auto": "9, the publisher's"}
    table = section.table("Flags", "Tiles", f"Right of {NUM_PAGES}")
    for (flags, detail), score in sorted(scores.items(), key=lambda item: item[0][1] != "low"):
        table.append([f"`{flags}`" if flags else "none", tiles[detail], str(score)])
    return section
