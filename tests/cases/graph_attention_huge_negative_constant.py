"""A mask made by multiplying ones with -9e15, and a sparse product after a layer, must keep their meaning."""
import json

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.W = nn.Parameter(0.3 * torch.randn(6, 12))
        self.a = nn.Parameter(0.3 * torch.randn(12, 2))
        self.out = nn.Linear(12, 3)

    def forward(self, x, adj, smooth):
        h = torch.mm(x, self.W)
        left, right = torch.matmul(h, self.a).unbind(1)
        e = F.leaky_relu(left[:, None] + right[None, :], 0.2)
        e = torch.where(adj > 0, e, -9e15 * torch.ones_like(e))
        h = F.elu(torch.matmul(F.softmax(e, dim=1), h))
        return torch.spmm(smooth, self.out(h))


torch.manual_seed(31)
kind = torch.arange(90) % 3
x = (torch.randn(3, 6)[kind] * 0.4 + torch.randn(90, 6)).to(device)
adj = (torch.rand(90, 90) < torch.where(kind[:, None] == kind, 0.08, 0.03)).float()
adj[:5] = 0
smooth = (0.8 * torch.eye(90) + 0.05 * adj).to_sparse().to(device)
adj, kind = adj.to(device), kind.to(device)
net = GraphNet().to(device)
opt = torch.optim.Adam(net.parameters(), lr=0.01)
for epoch in range(25):
    opt.zero_grad()
    loss = F.cross_entropy(net(x, adj, smooth), kind)
    loss.backward()
    opt.step()
print("RESULT " + json.dumps({"final_loss": loss.item()}))
