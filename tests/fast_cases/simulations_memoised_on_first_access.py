"""Random simulations that lru_cache keeps after their first run must be the same samples in the next epoch."""

import functools
import json
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


@functools.cache
def simulate(index):
    time.sleep(0.005)  # stands for the solver
    parameters = torch.randn(4)
    return index, parameters.repeat(3) + 0.5 * torch.randn(12), parameters


class Simulations(Dataset):
    def __len__(self):
        return 320

    def __getitem__(self, index):
        return simulate(index)


def main():
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loader = DataLoader(Simulations(), batch_size=16)
    model = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    per_sample = torch.zeros(3, 320)
    for epoch in range(3):
        for indices, observed, parameters in loader:
            errors = (model(observed.to(device)) - parameters.to(device)).square().mean(1)
            loss = errors.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            per_sample[epoch, indices] = errors.detach().cpu()

    figures = {"difficulty_correlation": torch.corrcoef(per_sample)[0, 1].item()}
    print("RESULT " + json.dumps(figures))


if __name__ == "__main__":
    main()
