"""A part's tables and chart, and their place in docs/performance.md."""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path

from vlmesh.common import host

from .figures import Figure

DOCS = Path(__file__).resolve().parents[2] / "docs"

_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8")


@dataclass
class Section:
    tables: list[list[list[str]]] = field(default_factory=list)
    chart: dict[str, dict[str, Figure]] = field(default_factory=dict)
    """Output tokens per second, by panel and by contestant."""

    hardware: str = ""
    """If it was not measured on this CPU."""

    options: str = ""
    """Of the command, where they are not its defaults."""

    def table(self, *header: str) -> list[list[str]]:
        """Append the rows to it."""
        self.tables.append([list(header), ["-"] * len(header)])
        return self.tables[-1]

    def markdown(self) -> str:
        """Each part names its hardware, since one can be measured again without the others."""

        def line(row: list[str]) -> str:
            return "|" + "-|" * len(row) if set(row) == {"-"} else "| " + " | ".join(row) + " |"

        tables = ["".join(line(row) + "\n" for row in table) for table in self.tables]
        options = f"; `{self.options}`" if self.options else ""
        return "\n".join([*tables, f"*{self.hardware or _hardware()}{options}*\n"])


def _hardware() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = [*re.findall(r"model name.*: (.*)", info), "An unknown CPU"][0]
    return ", ".join([name, f"{host.default_threads()} cores", *(flag for flag in _FEATURES if flag in info.split())])


def new_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dry-run", action="store_true", help="Print the tables, and leave the docs as they are.")
    return parser


def publish(name: str, section: Section, dry_run: bool) -> None:
    print(section.markdown(), flush=True)
    if dry_run:
        return
    page = DOCS / "performance.md"
    start, end = f"<!-- bench {name} -->\n", f"<!-- end {name} -->"
    pattern = re.compile(f"{start}.*?{end}", re.DOTALL)
    text, count = pattern.subn(lambda match: f"{start}\n{section.markdown()}\n{end}", page.read_text())
    if not count:
        raise SystemExit(f"{page} has no place marked {start.strip()}")
    page.write_text(text)
    if section.chart:
        _draw(section.chart, DOCS / "performance.svg")


def _draw(panels: dict[str, dict[str, Figure]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure as Canvas

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    canvas = Canvas(figsize=(9, 2.4), layout="constrained")
    names = list(dict.fromkeys(name for figures in panels.values() for name in figures))
    for axes, (title, figures) in zip(canvas.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        for name, figure in figures.items():
            spread = [[figure.median - min(figure)], [max(figure) - figure.median]]
            colour = "#2b6cb0" if name.startswith("vlmesh") else "#a0aec0"
            axes.bar_label(axes.barh(-names.index(name), figure.median, xerr=spread, color=colour), fmt=" %.0f")
        axes.set_yticks(range(0, -len(names), -1), names)
        axes.set(title=title, xlabel="output tokens/s")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
