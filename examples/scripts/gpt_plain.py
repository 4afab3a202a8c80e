"""A character-level GPT. By default it learns to write like the source of Python's `argparse`."""

import argparse
import math
from pathlib import Path

import torch
from gpt_model import GPT
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, default=argparse.__file__)
parser.add_argument("--iters", type=int, default=300)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--accumulation", type=int, default=3)
parser.add_argument("--context", type=int, default=32)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--warmup", type=int, default=10)
parser.add_argument("--sample-every", type=int, default=100)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1337)

text = args.text.read_text(encoding="utf-8")
alphabet = sorted(set(text))
numbers = {character: number for number, character in enumerate(alphabet)}
windows = torch.tensor([numbers[character] for character in text]).unfold(0, args.context + 1, 1)
starts = torch.randint(len(windows), (args.iters * args.accumulation * args.batch_size,)).tolist()
loader = DataLoader(TensorDataset(windows[:, :-1], windows[:, 1:]), args.batch_size, sampler=starts)

model = GPT(len(alphabet), args.context).to(device)
matrices = [p for p in model.parameters() if p.ndim > 1]
others = [p for p in model.parameters() if p.ndim <= 1]
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))


def get_lr(it):
    if it < args.warmup:
        return args.lr * (it + 1) / args.warmup
    progress = (it - args.warmup) / max(args.iters - args.warmup, 1)
    return args.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))


batches = iter(loader)
out = Path("samples")
out.mkdir(exist_ok=True)
for it in range(args.iters):
    for group in optimizer.param_groups:
        group["lr"] = get_lr(it)
    for _ in range(args.accumulation):
        inputs, targets = next(batches)
        loss = model.loss(inputs.to(device), targets.to(device))
        (loss / args.accumulation).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if (it + 1) % args.sample_every == 0:
        sample = "".join(alphabet[number] for number in model.generate(numbers[" "], 200))
        (out / f"sample-{it + 1}.txt").write_text(sample, encoding="utf-8")

torch.save(model.state_dict(), out / "gpt.pt")
