"""Fine-tunes distilgpt2 on Debian's `fortunes`, whole or with `params.lora`: a model file.

It needs `transformers`, and `peft` for LoRA. Its batches are tiny, so that two cores can train it.
"""

from functools import cache

import torch
import torch.nn.functional as F
import transformers
from language_model import fortunes
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

MODEL = "distilbert/distilgpt2"
CONTEXT, BATCH_SIZE = 32, 1
_HELD_OUT_ROWS = 128


def build_model(params: dict) -> nn.Module:
    dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **dropout)
    if params.get("lora"):
        import peft

        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(model, config)
    return model


def train_data() -> DataLoader:
    return DataLoader(TensorDataset(_rows()[_HELD_OUT_ROWS:]), BATCH_SIZE, shuffle=True)


def eval_data() -> TensorDataset:
    return TensorDataset(_rows()[:_HELD_OUT_ROWS])


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    [text] = batch
    return F.cross_entropy(model(text[:, :-1]).logits.flatten(0, 1), text[:, 1:].flatten())


def build_optimizer(model: nn.Module, params: dict) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate = params.get("lr", 1e-3 if params.get("lora") else 5e-5)
    return torch.optim.AdamW(trained, rate, fused=True)


def build_scheduler(
    optimizer: torch.optim.Optimizer, total_steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    return transformers.get_linear_schedule_with_warmup(optimizer, total_steps // 10, total_steps)


@cache
def _rows() -> Tensor:
    """Of `CONTEXT` + 1 tokens that do not overlap, in an order that is always the same."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    lines = tokenizer(fortunes().splitlines(keepends=True))["input_ids"]
    tokens = torch.tensor([token for line in lines for token in line])
    rows = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
