"""Trains Transformer-base on a generated language pair: every word has one translation, and the order is reversed."""

import argparse
import math
import random
import time

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

PAD, BOS, EOS, FIRST_WORD = 0, 1, 2, 3


class Translator(nn.Module):
    def __init__(self, vocab_size, width, layers, heads, dropout=0.1, max_length=256):
        super().__init__()
        self.scale = math.sqrt(width)
        self.source_embedding = nn.Embedding(vocab_size, width, padding_idx=PAD)
        self.target_embedding = nn.Embedding(vocab_size, width, padding_idx=PAD)
        self.transformer = nn.Transformer(width, heads, layers, layers, 4 * width, dropout, batch_first=True)
        self.generator = nn.Linear(width, vocab_size)
        self.dropout = nn.Dropout(dropout)
        angles = torch.arange(max_length)[:, None] * torch.exp(torch.arange(0, width, 2) * -math.log(10000.0) / width)
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1))
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)

    def embed(self, table, tokens):
        return self.dropout(table(tokens) * self.scale + self.positions[: tokens.size(1)])

    def forward(self, source, target):
        future = torch.ones(target.size(1), target.size(1), dtype=torch.bool, device=target.device).triu(1)
        hidden = self.transformer(
            self.embed(self.source_embedding, source),
            self.embed(self.target_embedding, target),
            tgt_mask=future,
            tgt_is_causal=True,
            src_key_padding_mask=source == PAD,
            tgt_key_padding_mask=target == PAD,
            memory_key_padding_mask=source == PAD,
        )
        return self.generator(hidden)


def make_corpus(count, vocab_size, longest):
    words = range(FIRST_WORD, vocab_size)
    dictionary = dict(zip(words, random.sample(words, len(words))))
    corpus = []
    for _ in range(count):
        length = min(longest, 4 + int(random.gammavariate(3, longest / 10)))
        source = [FIRST_WORD - 1 + int(len(words) ** random.random()) for _ in range(length)]  # Zipf's law
        target = [BOS, *(dictionary[word] for word in reversed(source)), EOS]
        corpus.append((torch.tensor(source), torch.tensor(target)))
    return corpus


def collate(pairs):
    sources, targets = zip(*pairs)
    return pad_sequence(sources, batch_first=True), pad_sequence(targets, batch_first=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and short sentences, for a CPU")
    parser.add_argument("--batch-size", type=int, default=128, help="sentence pairs, padded to the longest")
    parser.add_argument("--pairs", type=int, default=25600)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--warmup", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--save", help="where to write the trained weights")
    args = parser.parse_args()

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    vocab_size, width, layers, heads, longest = (200, 32, 1, 2, 20) if args.small else (32000, 512, 6, 8, 100)
    corpus = make_corpus(args.pairs, vocab_size, longest)
    loader = DataLoader(corpus, batch_size=args.batch_size, shuffle=True, collate_fn=collate)

    model = Translator(vocab_size, width, layers, heads).to(device)
    criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr=width**-0.5, betas=(0.9, 0.98), eps=1e-9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) ** -0.5, (step + 1) * args.warmup**-1.5)
    )

    step, running_loss, started = 0, 0.0, time.time()
    for epoch in range(args.epochs):
        for source, target in loader:
            source, target = source.to(device), target.to(device)
            logits = model(source, target[:, :-1])
            loss = criterion(logits.reshape(-1, vocab_size), target[:, 1:].reshape(-1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            running_loss += loss.item()
            step += 1
            if step % 50 == 0:
                print(f"step {step} loss {running_loss / 50:.4f} {20 * (time.time() - started):.2f} ms/step")
                running_loss, started = 0.0, time.time()

    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
