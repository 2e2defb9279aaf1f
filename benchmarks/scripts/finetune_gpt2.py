"""Fine-tunes GPT-2 on Python's manual."""

import argparse

import torch
import torch.nn.functional as F
from python_manual import sentences
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--lr", type=float, default=3e-5)
parser.add_argument("--dropout", type=float, default=0.1)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(
    args.model, resid_pdrop=args.dropout, embd_pdrop=args.dropout, attn_pdrop=args.dropout, use_cache=False
).to(device)
tokens = torch.tensor(tokenizer(" ".join(sentences("specialnames") + sentences("compound")), verbose=False).input_ids)


def get_batch():
    starts = torch.randint(len(tokens) - args.length, (args.batch_size,))
    windows = torch.stack([tokens[start : start + args.length + 1] for start in starts])
    return windows[:, :-1].to(device), windows[:, 1:].to(device)


optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95), weight_decay=0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

model.train()
for step in range(1, args.steps + 1):
    inputs, targets = get_batch()
    logits = model(inputs).logits
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    print(f"step {step} loss {loss.item():.6f}")
