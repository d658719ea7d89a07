"""A model whose every row is a hash of all before it, and random sequences for it."""

from dataclasses import dataclass

from vlmesh.scheduler.core.sequence import Image, Sequence
from vlmesh.scheduler.runtime.image_spans import attended_images

PLACEHOLDER, STOP = 9, 0
IMAGE_ROWS = {"a": 3, "b": 3, "c": 7, "d": 12}
LONGEST, LONGEST_RUN, MAX_CROSS_ROWS = 60, 10, 19
_TOKENS = (0, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 4, 5)  # some are likelier, so that guesses can be right
_ADAPTERS = [("", "")] * 9 + [("x", "1"), ("x", "2"), ("y", "1")]  # x had other files, which y has too


def next_token(row):
    return _TOKENS[row % 13]


def score(row):
    return row % 1000


def ruled(token, output):
    """A rule that depends on all of the output so far."""
    return (token + sum(output)) % 9


def compute(row, start, token_ids, pieces, views, two_way):
    """The rows from position `start` on, after `row`."""
    inputs = list(token_ids)
    for piece in pieces:
        for offset in range(piece.num_rows):
            inputs[piece.position - start + offset] = (ord(piece.key), piece.image_row + offset)
    for positions, keys in views:
        for position in positions:
            inputs[position - start] = (inputs[position - start], *map(ord, keys))
    for run in two_way:
        for position in run:
            inputs[position - start] = (inputs[position - start], run.stop)
    return [row := hash((row, value)) for value in inputs]


@dataclass
class Solo:
    """A sequence as it goes alone and undisturbed. Its rows also depend on whom it may share them with."""

    root: int
    rows: list[int]
    answer: list[int]

    @classmethod
    def of(cls, sequence, prefix_caching):
        request = -1 if prefix_caching else ord(sequence.request_id) if sequence.request_id else sequence.id
        root, images = hash((len(sequence.cache_salt), request, int(sequence.adapter_digest or 0))), sequence.images
        attended = [image for image in images if image.cross_rows]

        def views(start, end):
            seen = ((p, [image.key for image in attended if p in image.seen_from]) for p in range(start, end))
            return [((position,), keys) for position, keys in seen if keys] if attended else ()

        length = len(sequence.tokens)
        pieces = [] if attended else [piece for image in images for piece in image.slices(0, length)]
        runs = [run for image in images if image.two_way for run in image.runs]
        rows, answer = compute(root, 0, sequence.tokens, pieces, views(0, length), runs), []
        while len(answer) < sequence.max_tokens and not (answer and answer[-1] in sequence.stop_token_ids):
            token = next_token(rows[-1])
            answer.append(ruled(token, answer) if sequence.rules else token)
            rows += compute(rows[-1], len(rows), answer[-1:], (), views(len(rows), len(rows) + 1), ())
        return cls(root, rows, answer)


def random_sequence(rng, sequence_id, cross, two_way):
    """Few tokens and few images, so that prompts often share a start."""
    tokens, images = [1] * rng.choice([0, 4, 9]), []
    for key in rng.choices(list(IMAGE_ROWS), k=rng.choice([0, 0, 1, 1, 2])):
        runs = []
        for length in [1] if cross else (IMAGE_ROWS[key] - 2, 2):
            runs.append(range(len(tokens), len(tokens) + length))
            tokens += [PLACEHOLDER] * length + [2] * (rng.choice([0, 3]) if cross else 1)
        images.append(Image(key, "encoder", tuple(runs), two_way=two_way))
    if cross:
        images = attended_images(images, [IMAGE_ROWS[image.key] for image in images], MAX_CROSS_ROWS)
    tokens += rng.choices([1, 2], k=rng.randint(1, 8))
    stops = frozenset(rng.choice([[], [STOP]]))
    sequence = Sequence(sequence_id, tokens, len(tokens), rng.randint(1, 15), stops, tuple(images))
    kind = rng.choice(["plain"] * 5 + ["rules", "rules", "scores", "only scores", "mean", "last"])
    sequence.rules = "some" if kind == "rules" else None
    sequence.scores_prompt = "scores" in kind
    sequence.pooling = kind if kind in ("mean", "last") else None
    if sequence.pooling or kind == "only scores":
        sequence.max_tokens = 0
    sequence.cache_salt, sequence.request_id = rng.choice(["", "", "", "salt"]), rng.choice(["", "a", "a", "b"])
    sequence.adapter, sequence.adapter_digest = rng.choice(_ADAPTERS)
    return sequence
