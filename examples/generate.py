"""Text generation with transformers: python examples/generate.py "PROMPT" --model model.gguf

The model is a GGUF file, OWNER/REPOSITORY/FILE.gguf on the hub, or a Hugging Face checkpoint,
whose experts are packed first. The default is Granite's checkpoint, a download of 2.7 GB.
Needs the `transformers` extra.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from moe_cpu.integrations.pack import pack
from moe_cpu.integrations.transformers import from_pretrained, load_tokenizer
from moe_cpu.integrations.transformers.conversation import Conversation

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--experts", type=Path, help="keep a checkpoint's packed experts in this file")
parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
arguments = parser.parse_args()
name = arguments.model

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    if Path(name).exists() != Path(name, "config.json").exists() or name.endswith(".gguf"):
        model, tokenizer = from_pretrained(name), load_tokenizer(name)
    else:
        experts = arguments.experts or Path(folder, "experts.gguf")
        if not experts.exists():
            pack(name, experts, "Q8_0", progress=True)
        model = from_pretrained(name, experts=experts, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    # A thin loop around model.generate, which applies the chat template and times the tokens.
    conversation = Conversation(model, tokenizer)
    conversation.ask(
        arguments.prompt, lambda text: print(text, end="", flush=True), arguments.tokens, 0
    )

print()
for part in ("prompt", "decode"):
    if speed := conversation.speeds()[f"{part}_tokens_per_second"]:
        print(f"{part}: {speed:.1f} tokens/s")
