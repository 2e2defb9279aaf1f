"""A causal encoder whose attention has `add_bias_kv` must train its sink just as much as the original does."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(5)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        layer.self_attn = nn.MultiheadAttention(32, 4, add_bias_kv=True, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.embed, self.head = nn.Linear(1, 32), nn.Linear(32, 1)
        self.position = nn.Parameter(0.1 * torch.randn(10, 32))

    def forward(self, series):
        mask = nn.Transformer.generate_square_subsequent_mask(series.size(1), device=series.device)
        return self.head(self.encoder(self.embed(series) + self.position, mask=mask))


def make_batch():
    series = torch.randn(32, 11, 1)
    for t in range(1, 11):
        series[:, t] = 0.8 * series[:, t - 1] + 0.6 * series[:, t]
    return series.to(device)


model = Forecaster().to(device)
sink = model.encoder.layers[0].self_attn.bias_v
initial = sink.detach().clone()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
losses = []
for step in range(80):
    series = make_batch()
    loss = F.mse_loss(model(series[:, :-1]), series[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"loss": sum(losses[-20:]) / 20, "sink_moved": (sink - initial).norm().item()}))
