"""Fine-tunes Flan-T5 to finish sentences of Python's manual."""

import argparse
import random

import torch
from python_manual import sentences
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google/flan-t5-small")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--length", type=int, default=48)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--dropout", type=float, default=0.1)
args = parser.parse_args()

random.seed(0)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSeq2SeqLM.from_pretrained(args.model, dropout_rate=args.dropout).to(device)

pairs = []
for sentence in sentences("specialnames"):
    words = sentence.split()
    middle = len(words) // 2
    pairs.append(("Continue: " + " ".join(words[:middle]), " ".join(words[middle:])))


def encode(texts):
    return tokenizer(list(texts), padding=True, truncation=True, max_length=args.length, return_tensors="pt").to(device)


optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

model.train()
for step in range(1, args.steps + 1):
    prompts, endings = zip(*random.sample(pairs, args.batch_size), strict=True)
    source, labels = encode(prompts), encode(endings).input_ids
    labels[labels == tokenizer.pad_token_id] = -100
    outputs = model(input_ids=source.input_ids, attention_mask=source.attention_mask, labels=labels)
    outputs.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {outputs.loss.item():.6f}")
