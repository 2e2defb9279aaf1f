"""Trains BERT-base to tell whether two sentences are paraphrases, on generated pairs shaped like MRPC's."""

import argparse
import time

import torch
import torch.nn.functional as F
from bert_model import BertConfig, BertModel, init_weights, parameter_groups, warmup_linear
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLS, SEP, FIRST_WORD = 101, 102, 200


class BertForSequenceClassification(nn.Module):
    def __init__(self, config, labels=2):
        super().__init__()
        self.bert = BertModel(config)
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(config.hidden_size, labels)
        self.apply(init_weights)

    def forward(self, input_ids, segment_ids, input_mask):
        hidden = self.bert(input_ids, segment_ids, input_mask)
        pooled = torch.tanh(self.pooler(hidden[:, 0]))
        return self.classifier(self.dropout(pooled))


def make_pairs(count, length, vocab_size):
    """A paraphrase shares its topic, a small band of the vocabulary, with the first sentence."""
    labels = torch.randint(2, (count,))
    first_topic = torch.randint(2, (count, 1))
    second_topic = torch.where(labels[:, None] == 1, first_topic, 1 - first_topic)
    split = torch.randint(length // 8, length // 2, (count, 1))
    end = split + torch.randint(length // 8, length // 2, (count, 1))
    position = torch.arange(length)
    segment_ids = ((position > split) & (position <= end)).long()
    topical = FIRST_WORD + 50 * torch.where(segment_ids == 1, second_topic, first_topic)
    topical = topical + torch.randint(50, (count, length))
    words = torch.randint(FIRST_WORD, vocab_size, (count, length))
    input_ids = torch.where(torch.rand(count, length) < 0.5, topical, words)
    input_ids[:, 0] = CLS
    input_ids[(position == split) | (position == end)] = SEP
    input_mask = (position <= end).long()
    return TensorDataset(input_ids * input_mask, segment_ids, input_mask, labels)


def evaluate(model, loader, device):
    model.eval()
    correct = 0
    with torch.no_grad():
        for batch in loader:
            input_ids, segment_ids, input_mask, labels = (t.to(device) for t in batch)
            logits = model(input_ids, segment_ids, input_mask)
            correct += (logits.argmax(-1) == labels).sum().item()
    return correct / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and short sentences, for a CPU")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--save", help="where to write the trained weights")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = BertConfig(vocab_size=1000, hidden_size=64, layers=2, heads=2) if args.small else BertConfig()
    length = 32 if args.small else 128
    train_loader = DataLoader(make_pairs(3668, length, config.vocab_size), batch_size=args.batch_size, shuffle=True)
    dev_loader = DataLoader(make_pairs(408, length, config.vocab_size), batch_size=args.batch_size)

    model = BertForSequenceClassification(config).to(device)
    optimizer = torch.optim.AdamW(parameter_groups(model, 0.01), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warmup_linear(args.epochs * len(train_loader)))

    for epoch in range(args.epochs):
        model.train()
        total_loss, started = 0.0, time.time()
        for batch in train_loader:
            input_ids, segment_ids, input_mask, labels = (t.to(device) for t in batch)
            logits = model(input_ids, segment_ids, input_mask)
            loss = F.cross_entropy(logits, labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            total_loss += loss.item()
        step_ms = 1000 * (time.time() - started) / len(train_loader)
        accuracy = evaluate(model, dev_loader, device)
        print(f"epoch {epoch} loss {total_loss / len(train_loader):.4f} accuracy {accuracy:.3f} {step_ms:.2f} ms/step")

    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
