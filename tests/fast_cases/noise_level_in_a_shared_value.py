"""A noise level that the loop sets in a multiprocessing Value must apply from the next batch on."""

import json
import multiprocessing
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self):
        self.clean = torch.randn(1920, 3) @ torch.randn(3, 12) / 2
        self.noise = torch.randn(1920, 12)
        self.level = multiprocessing.Value("d", 0.1)

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        time.sleep(0.0006)  # stands for decoding a file
        return self.clean[index] + self.level.value * self.noise[index], self.clean[index]


def main():
    torch.manual_seed(20)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = Noisy()
    model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 12)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    losses, noise = [], []
    for step, (noisy, clean) in enumerate(DataLoader(data, batch_size=32)):
        loss = F.mse_loss(model(noisy.to(device)), clean.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        noise.append((noisy - clean).std().item())
        data.level.value = 1.5 if step % 20 >= 14 else 0.1
    hard = [step for step in range(1, 60) if (step - 1) % 20 >= 14]
    print(
        "RESULT "
        + json.dumps(
            {
                "hard_loss": sum(losses[s] for s in hard) / len(hard),
                "hard_noise": sum(noise[s] for s in hard) / len(hard),
            }
        )
    )


if __name__ == "__main__":
    main()
