"""Fine-tunes BERT to tell which chapter of Python's manual a sentence comes from."""

import argparse

import torch
from python_manual import sentences
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

CHAPTERS = ["formatstrings", "debugger", "execmodel", "string-methods"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-bert/bert-base-uncased")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--lr", type=float, default=2e-5)
parser.add_argument("--dropout", type=float, default=0.1)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(
    args.model, num_labels=len(CHAPTERS), hidden_dropout_prob=args.dropout, attention_probs_dropout_prob=args.dropout
).to(device)


def collate(examples):
    texts, labels = zip(*examples, strict=True)
    batch = tokenizer(list(texts), padding=True, truncation=True, max_length=args.length, return_tensors="pt")
    return {**batch, "labels": torch.tensor(labels)}


examples = [(text, label) for label, chapter in enumerate(CHAPTERS) for text in sentences(chapter)]
loader = DataLoader(examples, batch_size=args.batch_size, shuffle=True, collate_fn=collate)
groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=args.lr)
scheduler = get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

model.train()
step = 0
while step < args.steps:
    for batch in loader:
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step += 1
        print(f"step {step} loss {loss.item():.6f}")
        if step == args.steps:
            break
