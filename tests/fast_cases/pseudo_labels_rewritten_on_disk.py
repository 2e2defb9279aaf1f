"""Label files that the loop rewrites in the middle of an epoch must be what the very next batches read."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Tiles(Dataset):
    def __init__(self, tiles, label_file):
        self.tiles, self.label_file = tiles, label_file

    def __len__(self):
        return len(self.tiles)

    def __getitem__(self, index):
        time.sleep(0.003)  # stands for decoding the tile
        return self.tiles[index], torch.from_numpy(np.load(self.label_file)[index])


def main(folder):
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tiles, label_file = torch.randn(480, 16, 8), folder / "labels.npy"
    refined = (tiles @ torch.randn(8, 1) / 2).numpy()
    np.save(label_file, 0.2 * refined)
    loader = DataLoader(Tiles(tiles, label_file), batch_size=8)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    losses = []
    for step, (x, y) in enumerate(loader):
        x, y = x.to(device), y.to(device)
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 29:
            np.save(folder / "next.npy", refined)
            (folder / "next.npy").replace(label_file)

    figures = {"after_relabelling": np.mean(losses[30:40]), "last": np.mean(losses[-10:])}
    print("RESULT " + json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
