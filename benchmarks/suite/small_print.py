"""Full pages and screenshots in small type, and how many of their values vlmesh and transformers read."""

import functools
import hashlib
import inspect
import json
import random
import re
import textwrap
from importlib.metadata import version
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont

from support.mesh import SMOLVLM, Api, serve
from support.paths import ROOT
from support.pictures import user
from support.reference import Reference
from vlmesh import kernels
from vlmesh.models.checkpoint import Checkpoint

from .report import Section

POINTS = (7, 8, 9)
NUM_PAGES, MAX_TOKENS = 4, 16

_KEPT = ROOT / ".tools" / "small-print"
_LABELS = ("invoice number", "order number", "customer number", "postal code", "tracking number", "reference number")
_WORDS = (
    "the goods remain our property until they are paid in full and any damage must be reported to the carrier "
    "within a week of delivery while returns need written consent from the office that issued this statement"
)


class Medium(NamedTuple):
    name: str
    size: tuple[int, int]
    dpi: int
    has_window: bool


MEDIA = (Medium("A4 pages", (1654, 2339), 200, False), Medium("Screenshots", (1920, 1080), 96, True))


class Page(NamedTuple):
    medium: Medium
    picture: Image.Image
    values: dict[str, str]
    """By the question that asks for each."""


class Answer(NamedTuple):
    text: str
    num_prompt_tokens: int


def make_page(number: int) -> Page:
    """Six sections, two in each size of type. Each is a labelled number above a paragraph of random words."""
    rng, medium = random.Random(number), MEDIA[number % len(MEDIA)]
    picture = Image.new("RGB", medium.size, "white")
    draw, (width, height), margin = ImageDraw.Draw(picture), medium.size, medium.dpi * 3 // 4
    left = margin
    if medium.has_window:
        left += 240
        draw.rectangle((0, 0, 240, height), "#eceff3")
        draw.rectangle((0, 0, width, 40), "#27364b")
        draw.multiline_text((24, 64), "Inbox\nOrders\nCustomers\nReports", "black", _font(9, medium), spacing=16)
    values, room = {}, (height - 2 * margin) // len(_LABELS)
    for index, label in enumerate(rng.sample(_LABELS, len(_LABELS))):
        font, value = _font(POINTS[index % len(POINTS)], medium), str(rng.randrange(10_000, 100_000))
        prose = " ".join(rng.choices(_WORDS.split(), k=400)).capitalize()
        lines = textwrap.wrap(prose, int((width - left - margin) / font.getlength(prose) * len(prose) * 0.95))
        text = "\n".join([f"{label.capitalize()}: {value}", "", *lines[:4]])
        draw.multiline_text((left, margin + index * room), text, "black", font, spacing=font.size // 2)
        values[f"What is the {label}?"] = value
    return Page(medium, picture, values)


def _font(points: int, medium: Medium) -> ImageFont.FreeTypeFont:
    return ImageFont.load_default(points * medium.dpi / 72)


@torch.inference_mode()
def ask_transformers(reference: Reference, page: Page) -> list[Answer]:
    """With its processor's defaults. The tower runs once for all of a page's questions."""
    answers, features = [], None
    for question in page.values:
        inputs = reference.inputs([user(page.picture, question)])
        pixels = inputs.pop("pixel_values"), inputs.pop("pixel_attention_mask")
        features = features or reference.model.get_image_features(*pixels, return_dict=True)
        (ids,) = reference.model.generate(
            **inputs, mm_encoder_outputs={"image": features}, do_sample=False, max_new_tokens=MAX_TOKENS
        )
        length = inputs["input_ids"].shape[1]
        answers.append(Answer(reference.tokenizer.decode(ids[length:], skip_special_tokens=True).strip(), length))
    return answers


def ask_vlmesh(api: Api, page: Page, detail: str) -> list[Answer]:
    replies = (
        api.chat([user(page.picture, question, detail=detail)], max_tokens=MAX_TOKENS, ignore_eos=False)
        for question in page.values
    )
    return [Answer(r["choices"][0]["message"]["content"].strip(), r["usage"]["prompt_tokens"]) for r in replies]


def num_read(page: Page, answers: list[Answer]) -> int:
    pairs = zip(page.values.values(), answers, strict=True)
    return sum(value in re.findall(r"\d+", answer.text) for value, answer in pairs)


def reference_answers(pages: list[Page]) -> list[list[Answer]]:
    """They take minutes, so each page's are kept under a digest of all that decides them."""
    versions = [Checkpoint.open(SMOLVLM).revision, *map(version, ("torch", "transformers", "pillow"))]
    reference, answers = functools.cache(lambda: Reference(SMOLVLM)), []
    for page in pages:
        recipe = [versions, inspect.getsource(ask_transformers), MAX_TOKENS, page.picture.size, list(page.values)]
        path = _KEPT / f"{hashlib.sha256(json.dumps(recipe).encode() + page.picture.tobytes()).hexdigest()}.json"
        if not path.exists():
            _KEPT.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(ask_transformers(reference(), page)))
        answers.append([Answer(*answer) for answer in json.loads(path.read_text())])
    return answers


def run(rounds: int) -> Section:
    pages = [make_page(number) for number in range(NUM_PAGES)]
    theirs = reference_answers(pages)
    rows = {"transformers, float32": theirs}
    with serve(SMOLVLM) as api:
        rows["vlmesh, no flags"] = [ask_vlmesh(api, page, "auto") for page in pages]
        rows["vlmesh, `detail` low"] = [ask_vlmesh(api, page, "low") for page in pages]
    if "avx2" in kernels.instruction_sets()[1:]:  # whose activations have a bit less
        with serve(SMOLVLM, env={kernels.VARIABLE: "avx2"}) as api:
            rows["vlmesh, held to AVX2"] = [ask_vlmesh(api, page, "auto") for page in pages]
    return tabulate(pages, rows, theirs)


def tabulate(pages: list[Page], rows: dict[str, list[list[Answer]]], theirs: list[list[Answer]]) -> Section:
    section, each = Section(), len(pages) // len(MEDIA) * len(_LABELS)
    kinds = [f"{medium.name}, read of {each}" for medium in MEDIA]
    table = section.table("", *kinds, "Prompt tokens", "Prompts as long as transformers'", "Answers word for word")
    for name, by_page in rows.items():
        read = [sum(num_read(p, a) for p, a in zip(pages, by_page, strict=True) if p.medium == m) for m in MEDIA]
        pairs = [pair for both in zip(by_page, theirs, strict=True) for pair in zip(*both, strict=True)]
        lengths = [answer.num_prompt_tokens for answer, _ in pairs]
        same = (
            sum(a.num_prompt_tokens == b.num_prompt_tokens for a, b in pairs),
            sum(a.text == b.text for a, b in pairs),
        )
        span = " to ".join(map(str, sorted({min(lengths), max(lengths)})))
        table.append([name, *map(str, read), span, *(f"{count} of {len(pairs)}" for count in same)])
    return section
