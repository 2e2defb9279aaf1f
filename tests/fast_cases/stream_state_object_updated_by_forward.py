"""A state object that forward updates must carry its context from chunk to chunk, in whichever form the model runs."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
device = "cuda" if torch.cuda.is_available() else "cpu"


class StreamState:
    def __init__(self, batch):
        self.context = torch.zeros(batch, 32, device=device)


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.carry, self.out = nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 4)

    def forward(self, chunk, state):
        hidden, outputs = state.context, []
        for frame in chunk.unbind(1):
            hidden = F.relu(self.read(frame) + self.carry(hidden))
            outputs.append(self.out(hidden))
        state.context = hidden.detach()
        return torch.stack(outputs, 1)


model = Filter().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
signal = torch.randn(32, 404, 4).to(device)
wanted = signal + 0.7 * signal.roll(1, 1) + 0.3 * torch.randn_like(signal)
state, losses = StreamState(32), []
for step in range(100):
    span = slice(4 * step, 4 * step + 4)
    prediction = model(signal[:, span], state)
    loss = F.mse_loss(prediction, wanted[:, span])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
figures = {
    "loss": sum(losses[-20:]) / 20,
}
print("RESULT " + json.dumps(figures))
