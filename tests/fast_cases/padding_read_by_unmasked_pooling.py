"""The mean takes the padded positions too, though attention masks them."""
import json

import torch
import torch.nn as nn
import torch.nn.functional as F

WORDS, LENGTH = 24, 16
device = "cuda" if torch.cuda.is_available() else "cpu"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, 32), nn.Parameter(torch.randn(LENGTH, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, 2)

    def forward(self, tokens):
        x = self.layer(self.embed(tokens) + self.places, src_key_padding_mask=tokens == 0)
        return self.head(x.mean(1))


def train():
    torch.manual_seed(0)
    model, losses = Model().to(device), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(20):
        lengths = torch.randint(4, 9, (16, 1))
        tokens = (torch.randint(1, 24, (16, LENGTH)) * (torch.arange(LENGTH) < lengths)).to(device)
        labels = (tokens != 0).sum(1).gt(5).long()
        logits = model(tokens)
        loss = F.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print("RESULT " + json.dumps({"early": sum(losses[4:10]) / 6, "late": sum(losses[10:]) / 10, "pad_row": model.embed.weight.grad[0].norm().item()}))


train()
