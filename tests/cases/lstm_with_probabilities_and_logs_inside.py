"""An LSTM over packed sequences whose model takes logs of its own probabilities, and its own BCE, must train."""
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

device = "cuda" if torch.cuda.is_available() else "cpu"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.lstm = nn.LSTM(8, 12, batch_first=True)
        self.deep = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(12, 12), nn.Tanh())))
        self.out = nn.Linear(12, 3)

    def forward(self, tokens, lengths, labels):
        packed = pack_padded_sequence(self.embed(tokens), lengths, batch_first=True, enforce_sorted=False)
        state = self.lstm(packed)[1][0][-1]
        scores = 3 * self.out(state + self.deep(state))
        p = torch.sigmoid(scores[:, 0]).clamp(1e-7, 1 - 1e-7)
        by_hand = -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()
        return by_hand + F.binary_cross_entropy(scores[:, 1:].softmax(1)[:, 0], labels)


torch.manual_seed(42)
tokens, lengths = torch.randint(10, (192, 4)), torch.randint(1, 5, (192,))
labels = ((tokens[:, 0] > 4) ^ (torch.rand(192) < 0.15)).float().to(device)
model = Tagger().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, amsgrad=True)
for step in range(20):
    optimizer.zero_grad(); loss = model(tokens.to(device), lengths, labels); loss.backward(); optimizer.step()
print("RESULT " + json.dumps({"final_loss": loss.item()}))
