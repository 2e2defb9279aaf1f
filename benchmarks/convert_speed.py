"""Time and peak memory of `autohalf convert` on generated projects of growing size, in which every file needs edits."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HEADER = "import torch\nfrom torch import nn\nfrom torch.utils.data import DataLoader\n"
EXPERIMENT = """

class Net{n}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(width, 4 * width)
        self.norm = nn.LayerNorm(4 * width)
        self.second = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        hidden = self.norm(torch.relu(self.first(x)))
        hidden = self.dropout(hidden)
        return x + self.second(hidden)


def summarise{n}(values, title):
    ordered = sorted(values)
    middle = ordered[len(ordered) // 2]
    spread = ordered[-1] - ordered[0]
    print(f"{{title}}: median {{middle:.3f}}, spread {{spread:.3f}}")
    return middle


def evaluate{n}(model, loader, device):
    model.eval()
    errors = []
    with torch.no_grad():
        for x, y in loader:
            prediction = model(x.to(device))
            errors.append((prediction - y.to(device)).abs().mean().item())
    return summarise{n}(errors, "error")


def train{n}(data, device):
    loader = DataLoader(data, batch_size=32, shuffle=True)
    model = Net{n}(64).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(10):
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(epoch, evaluate{n}(model, loader, device))


RESULT{n} = lambda data: train{n}(data, "cuda")
"""


def measure(lines: int, files: int) -> tuple[int, float, float, float]:
    each = lines // files // EXPERIMENT.count("\n")
    with tempfile.TemporaryDirectory() as folder:
        names = ["train", *(f"part{number}" for number in range(1, files))]
        texts = [HEADER + "".join(EXPERIMENT.format(n=f"{name}_{n}") for n in range(each)) for name in names]
        texts[0] = "".join(f"import {name}\n" for name in names[1:]) + texts[0]
        for name, text in zip(names, texts, strict=True):
            Path(folder, f"{name}.py").write_text(text)
        runs = []
        for _ in range(3):
            started = time.perf_counter()
            command = [sys.executable, "-m", "autohalf", "convert", "train.py"]
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, "convert failed"
            runs.append((time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return sum(text.count("\n") for text in texts), *sorted(runs)[1]


if __name__ == "__main__":
    print("| Lines | Files | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    for lines, files in ((500, 1), (5_000, 10), (10_000, 20), (20_000, 40), (20_000, 1), (200_000, 400)):
        written, seconds, cpu_seconds, megabytes = measure(lines, files)
        print(f"| {written:,} | {files} | {seconds:.2f} | {cpu_seconds:.2f} | {megabytes:.0f} |", flush=True)
