"""A mean teacher that is a dict of averaged tensors, run through `functional_call`, must follow the student."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.func import functional_call

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 48), nn.GELU(), nn.Linear(48, 48), nn.GELU())
        self.head = nn.Linear(48, 4)

    def forward(self, x):
        return self.head(self.body(x))


model = Student().to(device)
teacher = {name: weight.detach().clone() for name, weight in model.named_parameters()}
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
rule = torch.randn(10, 4).to(device)
losses, gaps = [], []
for step in range(90):
    x = torch.randn(96, 10).to(device)
    y = (x @ rule + torch.randn(96, 4).to(device)).argmax(1)
    logits = model(x + 0.2 * torch.randn_like(x))
    with torch.no_grad():
        guess = functional_call(model, teacher, (x,)).softmax(1)
    gap = F.mse_loss(logits.softmax(1), guess)
    loss = F.cross_entropy(logits[:48], y[:48]) + 2 * gap
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for name, weight in model.named_parameters():
        teacher[name].lerp_(weight.detach(), 0.05)
    losses.append(loss.item())
    gaps.append(gap.item())
figures = {
    "loss": sum(losses[-20:]) / 20,
    "gap": sum(gaps[-20:]) / 20,
}
print("RESULT " + json.dumps(figures))
