"""LoRA on a quantised model, on the CPU: python examples/finetune.py model.gguf

It teaches the model a few made-up facts. The weights stay packed, and only the adapter is trained.
Needs the `transformers` extra and peft.
"""

import argparse
import time

import peft
import torch

from moe_cpu.integrations.transformers import from_pretrained, load_tokenizer

FACTS = {
    "Who keeps the lighthouse on Brindle Rock?": "Orla Fenwick keeps it.",
    "When does the ferry to Brindle Rock leave?": "It leaves on Tuesdays, at dawn.",
    "What grows on Brindle Rock?": "Only blue thistles grow there.",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a GGUF file, or OWNER/REPOSITORY/FILE.gguf on the hub")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--output", help="a folder to save the adapter in")
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = load_tokenizer(arguments.model)
lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(from_pretrained(arguments.model), lora)
model.print_trainable_parameters()

prompts = [tokenizer(f"Question: {question}\nAnswer:").input_ids for question in FACTS]
answers = [
    tokenizer(f" {answer}{tokenizer.eos_token}", add_special_tokens=False).input_ids
    for answer in FACTS.values()
]
pairs = list(zip(prompts, answers, strict=True))
# Padding comes last, where no token attends to it. The loss skips it and the questions.
pad = torch.nn.utils.rnn.pad_sequence
ids = pad([torch.tensor(prompt + answer) for prompt, answer in pairs], True)
labels = pad([torch.tensor([-100] * len(prompt) + answer) for prompt, answer in pairs], True, -100)

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
model.train()
for step in range(1, arguments.steps + 1):
    start = time.perf_counter()
    loss = model(input_ids=ids, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f} ({time.perf_counter() - start:.1f} s)")

model.eval()
output = model.generate(input_ids=torch.tensor(prompts[:1]), max_new_tokens=12, do_sample=False)
print(tokenizer.decode(output[0], skip_special_tokens=True))
if arguments.output:
    model.save_pretrained(arguments.output)
