"""Two loaders that are seeded alike before each batch must shift an input and its target by the same amount."""

import json
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Shifted(Dataset):
    def __init__(self, traces):
        self.traces = traces

    def __len__(self):
        return len(self.traces)

    def __getitem__(self, index):
        time.sleep(0.0035)  # stands for reading the trace
        return self.traces[index].roll(random.randrange(32), -1)


def main():
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    clean = torch.randn(320, 1, 32)
    inputs = DataLoader(Shifted(clean + 0.5 * torch.randn_like(clean)), batch_size=8)
    targets = DataLoader(Shifted(clean), batch_size=8)
    model = nn.Sequential(nn.Conv1d(1, 16, 3, padding=1), nn.Tanh(), nn.Conv1d(16, 1, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    input_batches, target_batches, losses = iter(inputs), iter(targets), []
    for step in range(len(inputs)):
        random.seed(step)
        x = next(input_batches)
        random.seed(step)
        y = next(target_batches)
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    figures = {"first": np.mean(losses[:10]), "last": np.mean(losses[-15:])}
    print("RESULT " + json.dumps(figures))


if __name__ == "__main__":
    main()
