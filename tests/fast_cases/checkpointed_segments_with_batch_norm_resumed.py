"""checkpoint_sequential's extra updates of running statistics, and a resumed run, must stay as they are."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F
import io
from torch.utils.checkpoint import checkpoint_sequential

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

centres = 0.6 * torch.randn(4, 16)
all_y = torch.randint(0, 4, (768,))
all_x = centres[all_y] + torch.randn(768, 16)
train_x, train_y = all_x[:512].to(device), all_y[:512].to(device)
test_x, test_y = all_x[512:].to(device), all_y[512:].to(device)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32, momentum=0.01), nn.SiLU()) for _ in range(4)]
        self.stem, self.blocks, self.head = nn.Linear(16, 32), nn.Sequential(*blocks), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(checkpoint_sequential(self.blocks, 2, self.stem(x), use_reentrant=False))


def build():
    model = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, amsgrad=True)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)


model, optimizer, scheduler = build()
losses = []
for step in range(80):
    if step == 40:
        file = io.BytesIO()
        torch.save([part.state_dict() for part in (model, optimizer, scheduler)], file)
        model, optimizer, scheduler = build()
        for part, state in zip((model, optimizer, scheduler), torch.load(io.BytesIO(file.getvalue()))):
            part.load_state_dict(state)
    index = torch.randint(0, 512, (32,))
    x, y = train_x[index], train_y[index]
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    scheduler.step()
model.eval()
with torch.no_grad():
    test_logits = torch.cat([model(chunk) for chunk in test_x.split(8)])
figures = {"loss": sum(losses[-20:]) / 20, "test": F.cross_entropy(test_logits, test_y).item()}
figures["variance"] = model.blocks[0][1].running_var.mean().item()
figures["batches"] = model.blocks[0][1].num_batches_tracked.item() - 150
print("RESULT " + json.dumps(figures))
