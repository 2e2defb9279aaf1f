"""A frozen encoder's pooled output and hooked features must be the same under no_grad, padded positions included."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(25)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(20, 16, padding_idx=0), nn.Linear(16, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)

    def forward(self, tokens):
        hidden = self.encoder(self.embed(tokens), src_key_padding_mask=tokens == 0)
        return self.project(hidden.sum(1) / (tokens != 0).sum(1, keepdim=True))


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hint, self.project = nn.Embedding(20, 32, padding_idx=0), nn.Linear(32, 16), nn.Linear(32, 8)

    def forward(self, tokens):
        pooled = self.embed(tokens).sum(1) / (tokens != 0).sum(1, keepdim=True)
        return self.project(pooled), self.hint(pooled)


teacher, student = Teacher().to(device).eval(), Student().to(device)
features = {}
teacher.project.register_forward_hook(lambda module, args, output: features.update(pooled=args[0]))
optimizer = torch.optim.Adam(student.parameters(), lr=1e-2)
losses, sizes = [], []
for step in range(80):
    lengths = torch.randint(4, 9, (48, 1))
    lengths[0] = 8
    tokens = (torch.randint(1, 20, (48, 8)) * (torch.arange(8) < lengths)).to(device)
    with torch.no_grad():
        wanted = teacher(tokens)
    output, hint = student(tokens)
    loss = F.mse_loss(output, wanted) + F.mse_loss(hint, features["pooled"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    sizes.append(wanted.norm(dim=1).mean().item())
print("RESULT " + json.dumps({"loss": sum(losses[-20:]) / 20, "target_size": sum(sizes[-20:]) / 20}))
