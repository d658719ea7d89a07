"""Makes transformers' Llama-3.2-Vision compute what Meta's own code does, which is what we follow."""

from typing import Any

import torch


def follow_meta(model: Any) -> None:
    """The tower's intermediate states become the listed layers' inputs, and rows before the first image see none."""

    def skip_blind_rows(layer: Any, arguments: Any, options: Any, output: torch.Tensor) -> torch.Tensor:
        sees = options["full_text_row_masked_out_mask"]
        return output if sees is None else torch.where(sees[:, 0].bool(), output, arguments[0])

    tower = model.model.vision_model
    tower.intermediate_layers_indices = [index - 1 for index in tower.intermediate_layers_indices]
    for number in model.config.text_config.cross_attention_layers:
        model.model.language_model.layers[number].register_forward_hook(skip_blind_rows, with_kwargs=True)
