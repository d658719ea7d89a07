"""How one module's weights are stored, and which modules are stored in which way."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...common.errors import VlmeshError

Layout = Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8", "modelopt"]

WHOLE = 0
"""As the height or width of a block: the matrix's own."""

IN_LAYERS = r".*\.\d+\."


@dataclass(frozen=True)
class Scheme:
    layout: Layout
    bits: int
    is_float: bool = False
    block: tuple[int, int] = (1, WHOLE)
    """The outputs and the inputs that share a scale."""

    symmetric: bool = True
    act_order: bool = False
    """Whether a tensor must say which inputs form a group."""

    def bytes_per_weight(self, num_inputs: int) -> float:
        """In memory, where each row has its own scales, as wide as this format's usually are, and three floats."""
        scale = (1 if self.bits == 4 else 4) if self.is_float else 2
        num_groups = -(-num_inputs // (self.block[1] or num_inputs))
        return self.bits / 8 + (num_groups * (scale + (not self.symmetric)) + 12) / num_inputs

    def __str__(self) -> str:
        height, width = self.block
        if width != WHOLE:
            scales = f"groups of {width}" if height == 1 else f"blocks of {height}x{width}"
        else:
            scales = "a scale for each " + ("tensor" if height == WHOLE else "row")
        extras = ["zero points"] * (not self.symmetric) + ["act-order"] * self.act_order
        return ", ".join([f"{'fp' if self.is_float else 'int'}{self.bits}", scales, *extras])


class Rule(NamedTuple):
    covers: Callable[[str], object]
    """Whether it is about the module of this name."""

    scheme: Scheme | None

    @classmethod
    def of(cls, pattern: str, scheme: Scheme | None) -> "Rule":
        """The pattern matches names from their start."""
        try:
            return cls(re.compile(pattern).match, scheme)
        except re.error as error:
            raise VlmeshError(f"quantization_config: {pattern[:200]!r} is no regular expression: {error}") from None

    @classmethod
    def named(cls, names: Iterable[str], scheme: Scheme | None) -> "Rule":
        """They may be as many as a model has matrices. That of a layer's experts stands for each."""
        known = frozenset(names)
        return cls(lambda name: name in known or "".join(name.partition(".experts")[:2]) in known, scheme)


def rules_by_name(schemes: Mapping[str, Scheme | None]) -> list[Rule]:
    """One for each scheme."""
    distinct = dict.fromkeys(schemes.values())
    return [Rule.named((name for name, own in schemes.items() if own == scheme), scheme) for scheme in distinct]


@dataclass(frozen=True)
class Quantisation:
    method: str
    file: str
    """The one that says all this."""

    rules: tuple[Rule, ...]
    """The first that matches a module holds. Without one it is not quantised."""

    def declared(self, names: Sequence[str]) -> Scheme | None:
        """Of the module that goes by these names."""
        return next((rule.scheme for rule in self.rules if any(map(rule.covers, names))), None)

    def candidates(self, names: Sequence[str]) -> list[Scheme]:
        """For a module whose tensors are quantised, the likeliest first.

        Rules name modules as some version of transformers did in memory, so one that does not match may be meant too.
        Only the tensors' types and shapes may tell: a lost zero point must not make a module symmetric.
        """
        rules = sorted(self._quantising, key=lambda rule: not any(map(rule.covers, names)))
        distinct: dict[object, Scheme] = {}
        for scheme in filter(None, (rule.scheme for rule in rules)):
            distinct.setdefault((scheme.bits, scheme.is_float, scheme.block), scheme)
        return list(distinct.values())

    @functools.cached_property
    def _quantising(self) -> list[Rule]:
        rules = [rule for rule in self.rules if rule.scheme]
        return rules[:1] if len({rule.scheme for rule in rules}) == 1 else rules
