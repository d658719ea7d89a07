"""LoRA adapters in peft's format: random ones written without peft, and ones that peft trains."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from vlmesh.models import open_model
from vlmesh.models.spec import EMBEDDING, HEAD, LAYER_EMBEDDING

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def random_adapter(folder, base, seed=0, rank=4, only="", head=False, strength=0.3, **config):
    """Pairs on each linear module of the base's decoder whose stored name has a match of the regex `only`.

    The base may be quantised; none of its weights is read. Each pair moves a product by about `strength` times an
    input's size. The config's keys are peft's.
    """
    _, model = open_model(str(base))
    shapes = {}
    for name, shape in model.decoder.tensors(range(model.decoder.num_layers)):
        if len(shape) == 2 and name not in (EMBEDDING, LAYER_EMBEDDING) and (head or name != HEAD):
            module = model.stored_names(name)[0].removesuffix(".weight")
            shapes[module] = shapes.get(module, (0,))[0] + shape[0], shape[1]
    chosen = {module: shape for module, shape in shapes.items() if re.search(only, module)}
    return write_adapter(folder, base, chosen, seed, rank, strength, **config)


def write_adapter(folder, base, shapes, seed=0, rank=4, strength=0.3, **config):
    """With a pair for each module in `shapes`, which gives its weight's."""
    random, tensors = np.random.default_rng(seed), {}
    for module, (num_outputs, num_inputs) in shapes.items():
        a, b = (random.standard_normal(shape, np.float32) for shape in ((rank, num_inputs), (num_outputs, rank)))
        tensors[f"base_model.model.{module}.lora_A.weight"] = a * num_inputs**-0.5
        tensors[f"base_model.model.{module}.lora_B.weight"] = b * (strength / 2 * rank**-0.5)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    targets = sorted({module.rpartition(".")[2] for module in shapes})
    usual = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": rank, "lora_alpha": 2 * rank}
    (folder / CONFIG).write_text(json.dumps(usual | {"target_modules": targets} | config))
    return folder


def merged_copy(folder, base, adapter):
    """The oracle for `random_adapter`: a copy of a plain base with its pairs added, in float32 and untied."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors, pairs = {}, load_file(adapter / WEIGHTS)
    for path in Path(base).glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            tensors |= {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
    model, config = open_model(str(base))[1], json.loads((adapter / CONFIG).read_text())
    every = [name for name, _ in model.decoder.tensors(range(model.decoder.num_layers)) if name != EMBEDDING]
    spellings = {names[0]: names for names in map(model.stored_names, every)}
    for name in (name for name in pairs if ".lora_A." in name):
        first = name.removeprefix("base_model.model.").replace(".lora_A", "")
        stored = next(each for each in spellings.get(first, [first]) if each in tensors)
        change = config["lora_alpha"] / config["r"] * pairs[name.replace("lora_A", "lora_B")] @ pairs[name]
        is_tied = stored not in spellings.get(first, [first])[:1] and stored in model.stored_names(EMBEDDING)
        tensors[first if is_tied else stored] = tensors[stored] + change
        if is_tied:
            values = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(values | {"tie_word_embeddings": False}))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def edit_adapter(folder, edit):
    """`edit` changes the dict of its tensors."""
    tensors = load_file(folder / WEIGHTS)
    edit(tensors)
    save_file(tensors, folder / WEIGHTS)
    return folder


def trained_adapter(folder, base, seed=0, num_steps=3, inputs=None, learning_rate=0.02, **config):
    """Trains one with peft on `inputs`, or else on random tokens. Gives a `Reference` of peft's merged model.

    Adam moves each value of B by about the learning rate in each step, so a real model wants a lower one.
    """
    import peft
    import torch

    from .families import Oracle

    oracle = Oracle(base)
    torch.manual_seed(seed)
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    model = peft.get_peft_model(oracle.model, peft.LoraConfig(**usual | config))
    inputs = inputs or {"input_ids": torch.randint(64, 256, (2, 12))}
    optimiser = torch.optim.Adam([value for value in model.parameters() if value.requires_grad], learning_rate)
    for _ in range(num_steps):
        optimiser.zero_grad()
        logits, ids = model(**inputs, use_cache=False).logits, inputs["input_ids"]
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimiser.step()
    model.save_pretrained(folder)
    head = oracle.model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    head.weight = torch.nn.Parameter(head.weight.detach().clone())  # peft would merge into a tied embedding too
    oracle.model = model.merge_and_unload().eval()
    return oracle
