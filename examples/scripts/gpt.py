"""A character-level GPT. By default it learns to write like the source of Python's `argparse`."""

import argparse
import math
from pathlib import Path

import torch
from gpt_model import GPT

import rainband

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, default=argparse.__file__)
parser.add_argument("--iters", type=int, default=300)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--accumulation", type=int, default=3)
parser.add_argument("--context", type=int, default=32)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--warmup", type=int, default=10)
parser.add_argument("--eval-every", type=int, default=100)
parser.add_argument("--eval-iters", type=int, default=10)
parser.add_argument("--float16", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1337)

text = args.text.read_text(encoding="utf-8")
numbers = {character: number for number, character in enumerate(sorted(set(text)))}
tokens = torch.tensor([numbers[character] for character in text])
splits = {"train": tokens[: len(tokens) * 9 // 10], "val": tokens[len(tokens) * 9 // 10 :]}

model = GPT(len(numbers), args.context).to(device)
matrices = [p for p in model.parameters() if p.ndim > 1]
others = [p for p in model.parameters() if p.ndim <= 1]
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
scaler = torch.amp.GradScaler(device, enabled=args.float16)


def get_batch(split, number):
    """The number decides the draw, so that this script's two forms see the same batches."""
    windows = splits[split].unfold(0, args.context + 1, 1)
    draw = torch.Generator().manual_seed(number)
    batch = windows[torch.randint(len(windows), (args.batch_size,), generator=draw)].to(device)
    return batch[:, :-1], batch[:, 1:]


def get_lr(it):
    if it < args.warmup:
        return args.lr * (it + 1) / args.warmup
    progress = (it - args.warmup) / max(args.iters - args.warmup, 1)
    return args.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))


@torch.no_grad()
def estimate_loss():
    losses = [model.loss(*get_batch("val", number)) for number in range(args.eval_iters)]
    return torch.stack(losses).mean().item()


run = rainband.prepare(model, max_steps=args.iters, batches_per_step=args.accumulation)
out = run.files
iter_num, best_val_loss = 0, math.inf
for step in run.steps():
    for group in optimizer.param_groups:
        group["lr"] = get_lr(iter_num)
    for micro_step in step:
        inputs, targets = get_batch("train", iter_num * args.accumulation + micro_step)
        with torch.autocast(device, torch.float16, enabled=args.float16):
            loss = model.loss(inputs, targets)
        step.backward(scaler.scale(loss))
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    iter_num += 1
    if iter_num % args.eval_every == 0:
        val_loss = estimate_loss()
        print(f"step {iter_num}: loss {loss.item():.4f}, val loss {val_loss:.4f}")
        if val_loss < best_val_loss:
            best_val_loss = val_loss
            torch.save(model.state_dict(), out / "best.pt")

torch.save(model.state_dict(), out / "gpt.pt")
