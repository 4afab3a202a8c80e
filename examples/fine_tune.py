"""Fine-tunes a small pretrained language model on the lines of a text file.

It needs `pip install transformers datasets`. Without `params.text` it learns the Zen of Python.
Train with `rainband train examples/fine_tune.py --workers 2 --batch-size 4 --epochs 3`.
"""

import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from torch import nn

MODEL = "distilbert/distilgpt2"


def build_model(params: dict) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, **params.get("config", {}))


def train_data(params: dict) -> Dataset:
    if "text" in params:
        text = Path(params["text"]).read_text(encoding="utf-8-sig")
    else:
        text = subprocess.check_output([sys.executable, "-c", "import this"], text=True)
    return Dataset.from_dict({"text": [line for line in text.splitlines() if line.strip()]})


def collate(samples: list[dict]) -> transformers.BatchEncoding:
    """With `labels` in the batch, Rainband uses the model's own loss, weighted by its tokens."""
    texts = [sample["text"] for sample in samples]
    batch = _tokenizer()(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def build_optimizer(model: nn.Module, params: dict) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=params.get("lr", 1e-4))


def build_scheduler(
    optimizer: torch.optim.Optimizer, total_steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    return transformers.get_linear_schedule_with_warmup(optimizer, total_steps // 4, total_steps)


@cache
def _tokenizer() -> transformers.PreTrainedTokenizerBase:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
