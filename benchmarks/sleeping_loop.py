"""`sleeping_model.py` with a loop that makes the backward pass itself."""

from sleeping_model import build_model, compute_loss, train_data

from rainband.hooks import TrainingRun

__all__ = ["build_model", "compute_loss", "train_data", "train_loop"]


def train_loop(run: TrainingRun) -> None:
    for batch in run.batches():
        loss = compute_loss(run.model, batch)
        loss.backward()
        run.step(loss)
