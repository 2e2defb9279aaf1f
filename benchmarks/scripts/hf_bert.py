"""bert_mrpc's task and loop with Hugging Face's BertForSequenceClassification."""

import argparse
import time

import torch
from bert_model import warmup_linear
from bert_mrpc import make_pairs
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a tiny model and short sentences, for a CPU")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

torch.manual_seed(42)
device = "cuda" if torch.cuda.is_available() else "cpu"
small = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
config = BertConfig(**small) if args.small else BertConfig()
loader = DataLoader(make_pairs(3668, 32 if args.small else 128, config.vocab_size), batch_size=32, shuffle=True)
model = BertForSequenceClassification(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warmup_linear(args.epochs * len(loader)))

model.train()
for epoch in range(args.epochs):
    total_loss, started = 0.0, time.time()
    for batch in loader:
        input_ids, segment_ids, input_mask, labels = (t.to(device) for t in batch)
        loss = model(input_ids, attention_mask=input_mask, token_type_ids=segment_ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        total_loss += loss.item()
    step_ms = 1000 * (time.time() - started) / len(loader)
    print(f"epoch {epoch} loss {total_loss / len(loader):.4f} {step_ms:.2f} ms/step")
