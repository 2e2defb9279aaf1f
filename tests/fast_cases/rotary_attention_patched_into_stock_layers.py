"""Attention that is patched into stock encoder layers and goes by their `is_causal` must never see the future."""
import json
import types

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(4)
device = "cuda" if torch.cuda.is_available() else "cpu"


def rotate(x):
    angles = torch.arange(x.size(2), device=x.device)[:, None] * 0.5 ** torch.arange(x.size(3) // 2, device=x.device)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


def rotary_block(self, x, attn_mask, key_padding_mask, is_causal=False):
    attention = self.self_attn
    qkv = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
    q, k, v = qkv.unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=is_causal)
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 32), nn.Linear(32, 12)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), 2)
        for layer in self.encoder.layers:
            layer._sa_block = types.MethodType(rotary_block, layer)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8))

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens), mask=self.mask))


model = LanguageModel().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
losses = []
for step in range(100):
    tokens = (torch.randint(0, 4, (32, 9)).cumsum(1) % 12).to(device)
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print("RESULT " + json.dumps({"loss": sum(losses[-20:]) / 20}))
