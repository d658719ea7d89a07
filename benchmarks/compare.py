"""vlmesh beside its peers, in alternating rounds of one run. It rewrites the tables and the chart of the docs.

Run it on an otherwise idle machine.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from suite import growth, machine, quality, small_print, speculation, text, vision
from suite.report import new_parser, publish
from suite.two_billion import scheduling, speed

ROUNDS = 9
PARTS = {
    "machine": machine.run,
    "text": text.run,
    "speculation": speculation.run,
    "vision": vision.run,
    "growth": growth.run,
    "2b-int8": speed.at_int8,
    "2b-int4": speed.at_four_bits,
    "2b-defaults": speed.with_no_flags,
    "2b-long-prompt": scheduling.long_prompt,
    "2b-pinned": scheduling.pinned_stages,
    "perplexity": quality.perplexity,
    "small-print": small_print.run,
    "pages": quality.pages,
}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(PARTS)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    for name in arguments.parts or PARTS:
        section = PARTS[name](arguments.rounds)
        section.options = "" if arguments.rounds == ROUNDS else f"--rounds {arguments.rounds}"
        publish(name, section, arguments.dry_run)


if __name__ == "__main__":
    main()
