"""Layer inputs that a pre-hook keeps must multiply with fp32 statistics after the pass, as K-FAC's factors do."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
layers, layer_inputs = [model[0], model[2]], {}
factors = {layer: torch.eye(layer.in_features, device=device) for layer in layers}


def keep_input(layer, inputs):
    layer_inputs[layer] = inputs[0].detach()


for layer in layers:
    layer.register_forward_pre_hook(keep_input)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
mixing, losses = torch.randn(16, 4) / 4, []
for _ in range(40):
    batch = torch.randn(128, 16)
    x, y = batch.to(device), (batch @ mixing).to(device)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    for layer in layers:
        seen = layer_inputs[layer]
        factors[layer].addmm_(seen.T, seen, beta=0.9, alpha=0.1 / len(seen))
        damped = factors[layer] + 0.5 * torch.eye(layer.in_features, device=device)
        layer.weight.grad = torch.linalg.solve(damped, layer.weight.grad.T).T.contiguous()
    optimizer.step()
    losses.append(loss.item())

figures = {"loss": np.mean(losses[-10:]), "trace": factors[model[2]].trace().item()}
print("RESULT " + json.dumps(figures))
