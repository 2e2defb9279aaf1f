import json

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader
import autohalf

autohalf.configure(level="O1", dtype="bf16")

torch.manual_seed(0)
accelerator = autohalf.framework(Accelerator)()
net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
optimizer = autohalf.fuse(torch.optim.AdamW(net.parameters(), 0.01))
net, optimizer, loader = accelerator.prepare(net, optimizer, autohalf.loader(DataLoader(torch.randn(640, 8), batch_size=32)))
for x in loader:
    loss = nn.functional.cross_entropy(net(x), x[:, :4].argmax(1))
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
print("RESULT", json.dumps({"loss": loss.item()}))
