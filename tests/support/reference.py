"""The oracle: the same checkpoint in one transformers process, float32 and greedy."""

import base64
import io
import json

import torch
import transformers
from PIL import Image
from transformers.utils import is_torchvision_available


class Reference:
    def __init__(self, model):
        self.takes_images = hasattr(transformers.AutoConfig.from_pretrained(model), "vision_config")
        kind = transformers.AutoModelForImageTextToText if self.takes_images else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(model, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.processor = transformers.AutoProcessor.from_pretrained(model) if self.takes_images else None
        if self.processor and is_torchvision_available():  # transformers then prefers its slightly different resizing
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
        self._answers = {}

    def inputs(self, messages, **image_options):
        """For messages in OpenAI's form. All their images must have the same detail."""
        if not self.takes_images:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        pictures, turns = [], []
        for message in messages:
            parts = message["content"]
            parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
            for image in (part["image_url"] for part in parts if part["type"] == "image_url"):
                pictures.append(Image.open(io.BytesIO(base64.b64decode(image["url"].partition(",")[2]))))
                if hasattr(self.processor.image_processor, "do_image_splitting"):
                    image_options.setdefault("do_image_splitting", image["detail"] != "low")
            turns.append(message | {"content": [p if p["type"] == "text" else {"type": "image"} for p in parts]})
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True)
        return self.processor(text=text, images=[pictures] if pictures else None, return_tensors="pt", **image_options)

    def chat(self, messages, max_tokens=8, **image_options):
        key = json.dumps([messages, max_tokens, image_options])
        if key not in self._answers:
            self._answers[key] = self._generate(self.inputs(messages, **image_options), max_tokens)
        return self._answers[key]

    def complete(self, token_ids, max_tokens=8):
        ids = torch.tensor([token_ids])
        return self._generate({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, max_tokens)

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(input_ids=torch.tensor([token_ids])).logits[0].numpy()

    def _generate(self, inputs, max_tokens):
        output = self.model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens, eos_token_id=None)
        return output[0, inputs["input_ids"].shape[1] :].tolist()
