"""A batch sampler that lazily picks the least visited samples must see the counts of the step just before."""

import json
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Scans(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(0.003)  # stands for decoding the scan
        return index, self.x[index], self.y[index]


class LeastVisited:
    def __init__(self, size, batches):
        self.visits, self.batches = np.zeros(size), batches

    def __len__(self):
        return self.batches

    def __iter__(self):
        return (np.argsort(self.visits, kind="stable")[:8].tolist() for _ in range(self.batches))


def main():
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    scans = torch.randn(480, 8)
    sampler = LeastVisited(480, 55)
    loader = DataLoader(Scans(scans, scans @ torch.randn(8, 1) / 2), batch_sampler=sampler)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    losses = []
    for indices, x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        sampler.visits[indices.numpy()] += 1

    figures = {"samples_seen": int((sampler.visits > 0).sum()), "loss": np.mean(losses[-25:])}
    print("RESULT " + json.dumps(figures))


if __name__ == "__main__":
    main()
