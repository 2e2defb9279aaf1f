import json

import torch
from autohalf.apex import amp
from autohalf.apex.normalization import FusedLayerNorm
from autohalf.apex.optimizers import FusedAdam
from torch import nn
import autohalf

autohalf.configure(level="O2", dtype="fp16")

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
net = nn.Sequential(nn.Linear(8, 16), FusedLayerNorm(16), nn.GELU(), nn.Linear(16, 4)).to(device)
optimizer = FusedAdam(net.parameters(), lr=0.01)
net, optimizer = amp.initialize(net, optimizer, opt_level="O2")
for step in range(20):
    x = torch.randn(32, 8).to(device)
    with autohalf.autocast():
        loss = (net(x) - x[:, :4]).square().mean()
    optimizer.zero_grad()
    with amp.scale_loss(loss, optimizer) as scaled:
        autohalf.backward(scaled)
    autohalf.clip_grad_norm_(amp.master_params(optimizer), 0.5)
    optimizer.step()
print("RESULT", json.dumps({"loss": loss.item()}))
