"""Labels of -100 under the default loss: as they are, or in a column if `params.case` says so."""

from losses import build_model, samples
from torch.utils.data import TensorDataset

__all__ = ["build_model"]


def train_data(params):
    inputs, labels = samples()
    return TensorDataset(inputs, labels[:, None] if params["case"] == "column" else labels)


eval_data = train_data
