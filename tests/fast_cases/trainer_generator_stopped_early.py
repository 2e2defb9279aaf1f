"""A training generator that is closed early must hand plain totals to its yields and to its finally block."""

import json

import torch
import torch.nn.functional as F
from torch import nn


def fit(model, optimizer, mixing, summary):
    total, history = 0.0, []
    try:
        for step in range(1, 101):
            batch = torch.randn(128, 16)
            x, y = batch.to(device), (batch @ mixing).to(device)
            loss = F.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(x)
            history.append(loss.item())
            if step % 7 == 0:
                yield step, total / (7 * len(x))
                total = 0.0
            elif step % 5 == 0:
                yield step, None
    finally:
        summary.update(json.loads(json.dumps({"history": history, "unreported": total})))


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
summary, reports = {}, []
training = fit(model, optimizer, torch.randn(16, 4) / 4, summary)
for step, report in training:
    if report is not None:
        reports.append(report)
    if step >= 45:
        break
training.close()

figures = {"report": reports[-1], "steps": len(summary["history"]), "unreported": summary["unreported"]}
print("RESULT " + json.dumps(figures))
