"""Small models on padded batches, and a loop that trains them with and without unpadding."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import autohalf

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS, WIDTH, HEADS, IGNORED = 24, 32, 2, -100


def rotate(x):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * 0.5 ** torch.arange(half, device=x.device)
    first, second = x[..., :half], x[..., half:]
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Block(nn.Module):
    def __init__(self, is_rotary):
        super().__init__()
        self.is_rotary = is_rotary
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, mask, is_causal):
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        if self.is_rotary:
            q, k = rotate(q).to(v.dtype), rotate(k).to(v.dtype)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        x += self.mlp(x.clone())
        return x


def key_mask(real):
    return real[:, None, None]


def additive_mask(real):
    return (1.0 - real[:, None, None].float()) * -10000.0


def causal_mask(real):
    return real[:, None, None] & torch.ones(real.shape[1], real.shape[1], dtype=torch.bool, device=real.device).tril()


def distance_mask(real):
    places = torch.arange(real.shape[1], device=real.device)
    return (-0.3 * (places - places[:, None]).abs()).masked_fill(~real[:, None, None], -math.inf)


class Encoder(nn.Module):
    """`read` makes the loss, and anything else that the step returns, from the last layer's activations."""

    def __init__(self, read, mask=key_mask, is_causal=False, is_rotary=False, classes=WORDS, between=None, depth=1):
        super().__init__()
        self.read, self.mask, self.is_causal, self.between = read, mask, is_causal, between or nn.Identity()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.blocks = nn.ModuleList(Block(is_rotary) for _ in range(depth))
        self.head, self.other_head = nn.Linear(WIDTH, classes), nn.Linear(WIDTH, 1)

    def forward(self, ids, labels):
        real = ids != 0
        x = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = self.between(block(x, self.mask and self.mask(real), self.is_causal))
        return self.read(self, x, real, labels)


def first_token(model, x, real, labels):
    logits = model.head(x[:, 0])
    return F.cross_entropy(logits, labels[:, 1].abs() % WORDS), logits


def tagging(model, x, real, labels):
    return F.cross_entropy(model.head(x).flatten(0, 1), labels.flatten(), label_smoothing=0.1)


def asserting(model, x, real, labels):
    """It stands here since pytest rewrites the assertions in a test's own file."""
    assert x.isfinite().all()
    return tagging(model, x, real, labels)


def next_token(model, x, real, labels):
    logits = model.head(x)[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels[:, 1:].reshape(-1))


class Translator(nn.Module):
    def __init__(self, batch_first, norm_first=False, depth=1):
        super().__init__()
        self.batch_first, self.words, self.head = batch_first, nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.inner = nn.Transformer(WIDTH, HEADS, depth, depth, 48, 0.0, batch_first=batch_first, norm_first=norm_first)

    def forward(self, ids, labels):
        source, target, labels = ids.roll(1, 0), ids[:, :-1], labels[:, 1:]
        future = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool, device=ids.device).triu(1)
        masks = {"src": source == 0, "memory": source == 0, "tgt": target == 0}
        if not self.batch_first:
            source, target, labels = source.t(), target.t(), labels.t()
        masks = {f"{name}_key_padding_mask": mask for name, mask in masks.items()}
        x = self.inner(
            self.words(source), self.words(target), tgt_mask=future, tgt_is_causal=self.batch_first or None, **masks
        )
        return F.cross_entropy(self.head(x).reshape(-1, WORDS), labels.reshape(-1))


def batches(count=10, lengths=(12,), size=4, edit=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for step in range(count):
        length = lengths[step % len(lengths)]
        ends = torch.randint(3, length // 2 + 2, (size, 1), generator=generator)
        ids = torch.randint(1, WORDS, (size, length), generator=generator) * (torch.arange(length) < ends)
        labels = (ids * 7 % WORDS).masked_fill(ids == 0, IGNORED)
        if edit:
            ids, labels = edit(step, ids, labels)
        yield ids.to(DEVICE), labels.to(DEVICE)


def train(make, data, **settings):
    """All that the script sees: the results of each step, and the weights at the end."""

    @autohalf.whole_step
    def step(model, ids, labels):
        with autohalf.autocast():
            return model(ids, labels)

    autohalf.reset()
    torch.compiler.reset()
    autohalf.configure(**{"level": "O0", "audit": False} | settings)
    torch.manual_seed(0)
    model, seen = make().to(DEVICE), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, weight_decay=0.1)
    for ids, labels in data:
        result = step(model, ids, labels)
        results = result if isinstance(result, tuple) else (result,)
        optimizer.zero_grad()
        autohalf.backward(results[0])
        optimizer.step()
        seen.append([tensor.detach() for tensor in results])
    return seen, model.state_dict()


def varlen_reference(operands, starts, longest, dropout, is_causal, scale):
    """Rows outside all sequences are NaN, since the kernel leaves them unwritten."""
    owners = []
    for tensor, bounds in zip(operands[:2], starts, strict=True):
        owners.append((torch.arange(len(tensor), device=tensor.device)[:, None] >= bounds).sum(1))
    mask = owners[0][:, None] == owners[1]
    heads_first = (tensor.transpose(0, 1) for tensor in operands)
    result = F.scaled_dot_product_attention(
        *heads_first, mask.tril() if is_causal else mask, dropout, scale=scale, enable_gqa=True
    )
    fits = (starts[0].diff().max() <= longest[0]) & (starts[1].diff().max() <= longest[1])
    return torch.where(fits & (owners[0] < len(starts[0]))[:, None, None], result.transpose(0, 1), math.nan)


def emulate_varlen_attention(monkeypatch):
    monkeypatch.setattr("autohalf.runtime.unpadding.attention.has_kernel", lambda query, value: True)
    monkeypatch.setattr("autohalf.runtime.core.torch_private.varlen_attention", varlen_reference)
