"""A training loop of your own, with mixup, on the digits example's model and data.

Train with `rainband train examples/own_loop.py --workers 2 --epochs 30 --lr 0.01`.
"""

import torch
import torch.nn.functional as F
from digits import build_model, eval_data, train_data

import rainband

__all__ = ["build_model", "eval_data", "train_data", "train_loop"]


def train_loop(run: rainband.TrainingRun) -> None:
    mixing = torch.distributions.Beta(0.2, 0.2)
    for images, labels in run.batches():
        share, partners = mixing.sample().item(), torch.randperm(len(labels), device=run.device)
        logits = run.model(share * images + (1 - share) * images[partners])
        loss = share * F.cross_entropy(logits, labels)
        loss += (1 - share) * F.cross_entropy(logits, labels[partners])
        loss.backward()
        run.step(loss)
        run.log(confidence=logits.softmax(1).amax(1).mean())
