"""Which back end serves a stage, and what to say when none can."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..common.errors import VlmeshError
from ..layers import Feature
from .backend_info import BACKENDS, BackendInfo
from .precision import Quantization, Wanted


class Need(NamedTuple):
    what: str
    """In the user's words."""

    is_met_by: Callable[[BackendInfo], bool]


def needs_of_flags(quantization: Quantization | None, kv_cache: str, num_ranks: int, device: str) -> list[Need]:
    """`device` may be auto."""
    needs = {
        Need(f"--quantization {quantization}", lambda info: quantization in info.quantizations): bool(quantization),
        Need(f"--kv-cache-dtype {kv_cache}", lambda info: kv_cache in info.kv_types): kv_cache != "auto",
        Need("--tensor-parallel-size", lambda info: bool(info.ranks_path)): num_ranks > 1,
        Need(f"--device {device}", lambda info: device in info.devices): device != "auto",
    }
    return [need for need, applies in needs.items() if applies]


def able_backends(needs: Iterable[Need], asked: str | None = None) -> list[BackendInfo]:
    """In order of preference. If there is none, or the one asked for is not among them, a ValueError says why."""
    able, causes = list(BACKENDS.values()), list[str]()
    for need in needs:
        left = [info for info in able if need.is_met_by(info)]
        if not left:
            raise ValueError(f"{' with '.join(causes)} needs the {_names(able)} back end, so no {need.what}")
        if asked and not need.is_met_by(BACKENDS[asked]):
            raise ValueError(f"{need.what} needs the {_names(left)} back end, not {asked}")
        if left != able:
            able, causes = left, [*causes, need.what]
    return [BACKENDS[asked]] if asked else able


def choose_backend(
    asked: str | None, wanted: Wanted, num_ranks: int, used: frozenset[Feature]
) -> tuple[BackendInfo, str]:
    """The choice, and a note if another had to give way: the one that was asked for, or the usual one."""
    needs = [_need_of(feature) for feature in sorted(used)]
    needs += needs_of_flags(wanted.quantization, wanted.kv_cache, num_ranks, "cuda" if wanted.gpus else "cpu")
    if wanted.dtype == "float32":
        needs.append(Need("--dtype float32", lambda info: info.exact))
    if wanted.quantization and wanted.is_quantised:  # any other would round the stored values again
        what = f"--quantization {wanted.quantization} of a quantised checkpoint"
        needs.append(Need(what, lambda info: info.precision(wanted).keeps_stored))
    note, first = "", asked or next(iter(BACKENDS))
    if lacking := used - BACKENDS[first].features:
        asked, note = None, "" if wanted.gpus else f"{first} has no {min(lacking)}"
    try:
        able = able_backends(needs, asked)
    except ValueError as error:
        raise VlmeshError(str(error)) from None
    available = [info for info in able if not info.unavailable(wanted)]
    if not available:
        reasons = (f"the {info.name} back end cannot run here: {info.unavailable(wanted)}" for info in able)
        flag = "--backend" if asked else "--kv-cache-dtype"
        raise VlmeshError(f"{'; '.join(reasons)}. Try without {flag}")
    if able[0].suits(wanted):
        note = note or able[0].unavailable(wanted)
    return next((info for info in available if info.suits(wanted)), available[0]), note


def _need_of(feature: Feature) -> Need:
    return Need(f"a model with {feature}", lambda info: feature in info.features)


def _names(backends: Iterable[BackendInfo]) -> str:
    return " or the ".join(info.name for info in backends)
