"""From the results that there are to tables."""

from ..report import Section
from .job import DECODING, Results

_SIDES = {"mesh": "vlmesh over REST", "stage": "Its stage alone", "transformers": "transformers"}
_STAGES = {"stage": "bfloat16", "int4": "`--quantization int4`", "experts": "Experts, 8 layers"}


def section(results: Results) -> Section:
    limits = results.get("limits", {})

    def share(result: dict[str, float]) -> str:
        kind = "bytes_s" if "bytes_s" in result else "flop_s"
        return f" ({result[kind] / limits[kind]:.0%})" if limits else ""

    def cell(name: str, form: str, with_share: bool = False) -> str:
        """Empty if that step did not run."""
        return form.format(**results[name]) + (share(results[name]) if with_share else "") if name in results else ""

    made = Section(hardware=limits.get("hardware", "The limits were not measured"))
    rows = {f"Decoding, {name}": name for name in DECODING} | {"Prompts": "prompts"}
    made.table("Tokens/s (share of the limit)", *_SIDES.values()).extend(
        [title, *(cell(f"{side} {name}", "{tokens_s:,.0f}", with_share=True) for side in _SIDES)]
        for title, name in rows.items()
    )
    made.table("Tokens/s of the stage alone", *_STAGES.values()).extend(
        [title, *(cell(f"{side} {name}", "{tokens_s:,.0f}") for side in _STAGES)] for title, name in rows.items()
    )
    many = f"mesh {list(DECODING)[1]}"
    others = {
        "Memory limit: read": limits and f"{limits['bytes_s'] / 1e9:,.0f} GB/s",
        "Matrix limit: a product in bfloat16": limits and f"{limits['flop_s'] / 1e12:.3g} TFLOP/s",
        "From `vlmesh serve` to ready": cell("start", "{ready_s:.0f} s"),
        "First token of a long prompt: the first request": cell("start", "{first_prompt_s:.3f} s"),
        "First token of a long prompt: later": cell("mesh one prompt", "{seconds:.3f} s"),
        "CPU time for a token: gateway, scheduler, clients": cell(
            many, "{gateway_cpu_us:.0f}, {scheduler_cpu_us:.0f} and {clients_cpu_us:.0f} µs"
        ),
        "A page through our tower": cell("tower", "{tiles:.0f} tiles in {seconds:.3f} s", with_share=True),
        "A page through transformers' tower": cell("transformers tower", "{seconds:.3f} s", with_share=True),
    }
    made.table("", "Measured").extend([title, text] for title, text in others.items() if text)
    return made
