"""A custom Function bound to a name, a codebook updated in forward and a second head without gradients must hold."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class ReverseAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, basis):
        ctx.basis = basis
        return x @ basis

    @staticmethod
    def backward(ctx, g):
        basis = ctx.basis
        del ctx.basis
        return g @ basis.T, None


project = ReverseAndProject.apply


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.spare = nn.Linear(6, 4), nn.Linear(4, 6), nn.Linear(4, 2)
        self.register_buffer("basis", torch.linalg.qr(torch.randn(4, 4))[0])
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("last", torch.zeros(4))

    def forward(self, x):
        z = self.encoder(x)
        self.centre.lerp_(z.detach().mean(0), 0.01)
        self.last = z.detach()[0]
        return self.decoder(torch.lerp(project(z, self.basis), self.centre.expand_as(z), 0.1))


torch.manual_seed(43)
x = (torch.randn(256, 6) + 1).to(device)
model = Quantiser().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
for step in range(30):
    optimizer.zero_grad()
    loss = F.l1_loss(model(x), x)
    loss.backward()
    optimizer.step()
all_fp32 = all(t.dtype == torch.float32 for t in model.state_dict().values())
print("RESULT " + json.dumps({"final_loss": loss.item(), "centre": model.centre.norm().item(),
                              "spare": model.spare.weight.norm().item(), "all_fp32": float(all_fp32)}))
