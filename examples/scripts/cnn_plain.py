"""A convolutional network on handwritten digits, which keeps the weights of its best epoch.

It has no dropout and does not shuffle, so that this script's two forms give the same weights.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3)
        self.fc1, self.fc2 = nn.Linear(512, 64), nn.Linear(64, 10)

    def forward(self, x):
        x = F.gelu(self.conv2(F.gelu(self.conv1(x))))
        return F.log_softmax(self.fc2(F.gelu(self.fc1(x.flatten(1)))), dim=1)


def train(model, device, loader, optimizer, epoch):
    model.train()
    for batch_idx, (data, target) in enumerate(loader):
        optimizer.zero_grad()
        loss = F.nll_loss(model(data.to(device)), target.to(device))
        loss.backward()
        optimizer.step()
        if batch_idx % 10 == 0:
            print(f"epoch {epoch}, batch {batch_idx}: loss {loss.item():.4f}")


@torch.no_grad()
def test(model, device, loader):
    model.eval()
    total = 0
    for data, target in loader:
        total += F.nll_loss(model(data.to(device)), target.to(device), reduction="sum").item()
    return total / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=48)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1.0)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(1)

    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    labels = torch.tensor(labels)
    train_loader = DataLoader(TensorDataset(images[:1440], labels[:1440]), args.batch_size)
    test_loader = DataLoader(TensorDataset(images[1440:], labels[1440:]), 256)

    model = Net().to(device)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=args.lr)
    scheduler = StepLR(optimizer, step_size=1, gamma=0.7)
    best = float("inf")
    for epoch in range(args.epochs):
        train(model, device, train_loader, optimizer, epoch)
        test_loss = test(model, device, test_loader)
        print(f"epoch {epoch}: test loss {test_loss:.4f}")
        if test_loss < best:
            best = test_loss
            torch.save(model.state_dict(), "best.pt")
        scheduler.step()


if __name__ == "__main__":
    main()
