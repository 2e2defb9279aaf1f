"""Two loaders side by side, a generator, an epoch that is cut short before a new split, `update_bn`, and a file
that is removed as soon as it has been read.
"""

import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
features = torch.randn(40, 6)
data = TensorDataset(features, features[:, :3].tanh())
model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    part, _ = random_split(data, [30, 10])
    for number, (x, y) in enumerate(DataLoader(part, batch_size=4, shuffle=True)):
        if number == 3:
            break
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
labelled = DataLoader(random_split(data, [19, 21])[0], batch_size=8, shuffle=True)
unlabelled = DataLoader(data, batch_size=6, shuffle=True, generator=torch.Generator().manual_seed(1))
for _ in range(2):
    for (x, y), (other, _) in zip(labelled, unlabelled, strict=False):
        optimizer.zero_grad()
        (nn.functional.mse_loss(model(x), y) + model(other).square().mean()).backward()
        optimizer.step()


class FoundLate(os.PathLike):
    def __fspath__(self):
        time.sleep(0.2 * int(os.environ.get("RANK", 0)))
        return "passing.pt"


torch.save(model.state_dict(), "passing.pt")
model.load_state_dict(torch.load(FoundLate()))
os.remove("passing.pt")
norm = nn.BatchNorm1d(6)
torch.optim.swa_utils.update_bn(labelled, norm)
RESULT = {"weights": list(model.state_dict().values()), "variance": [norm.running_var]}
