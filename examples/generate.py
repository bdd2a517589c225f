"""Text generation with transformers and packed experts: python examples/generate.py "PROMPT"

The first run downloads Granite (2.7 GB) and packs its experts. Needs the `transformers` extra.
"""

import argparse
import time
from pathlib import Path

import torch
import transformers

from moe_cpu.integrations.pack import pack
from moe_cpu.integrations.transformers import from_pretrained

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class TimedStreamer(transformers.TextStreamer):
    """Notes when the prompt and each new token arrive."""

    def __init__(self, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument(
    "--experts", type=Path, default=Path("granite-experts.gguf"), help="made if absent"
)
parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
arguments = parser.parse_args()

if not arguments.experts.exists():
    pack(MODEL, arguments.experts, "Q8_0", progress=True)
model = from_pretrained(MODEL, experts=arguments.experts, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": arguments.prompt}], add_generation_prompt=True, return_tensors="pt"
)
streamer = TimedStreamer(tokenizer)
model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False, streamer=streamer)

start, first, *later = streamer.times
print(f"\nprompt: {inputs.input_ids.numel() / (first - start):.1f} tokens/s")
if later:
    print(f"decode: {len(later) / (later[-1] - first):.1f} tokens/s")
