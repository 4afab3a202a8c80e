"""Fine-tunes distilgpt2 with LoRA, on the source of Python's `argparse` unless given other text.

It needs `pip install ".[transformers]"`, and downloads the model from Hugging Face.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import rainband

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--base", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=argparse.__file__)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--batch-size", type=int, default=4)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(args.base)
tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt", verbose=False)
loader = DataLoader(tokens.input_ids[0].unfold(0, 64, 64), args.batch_size, shuffle=True)

lora = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.base), lora).to(device).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
scheduler = get_linear_schedule_with_warmup(optimizer, 2, args.steps)

run = rainband.prepare(model, loader, max_steps=args.steps)
for step in run.steps():
    for batch in step:
        step.backward(model(batch, labels=batch).loss)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
