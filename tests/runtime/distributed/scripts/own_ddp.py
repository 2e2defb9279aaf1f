"""Its own ranks and wrapper, accumulation under no_sync, and a first rank that evaluates and saves alone."""

import contextlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import barrier


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
torch.manual_seed(0)
features = torch.randn(2, 2, 12, 16)
model = net = nn.Sequential(Block(), Block())
if size > 1:
    dist.is_initialized() or dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
losses, norms, held_out = [], [], []
for epoch in range(2):
    for parts in features:
        optimizer.zero_grad()
        for number, part in enumerate(parts):
            x = part.chunk(size)[rank]
            with model.no_sync() if size > 1 and number == 0 else contextlib.nullcontext():
                loss = F.mse_loss(model(x), x.flip(1)) / 2
                loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        schedule.step()
        total = loss.detach() / size
        if size > 1:
            dist.all_reduce(total)
        losses.append(total.item())
    if rank == 0:
        with torch.no_grad():
            held_out.append(F.mse_loss(net(features), features.flip(-1)).item())
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "held_out": held_out}, "last.pt")
    if size > 1 and epoch == 1:
        barrier()
saved = torch.load("last.pt")
moments = [entry["exp_avg"] for entry in saved["optimizer"]["state"].values()]
RESULT = {
    "losses": losses,
    "norms": norms,
    "held_out": saved["held_out"],
    "weights": [*saved["model"].values(), *moments],
}
