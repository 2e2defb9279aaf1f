"""Scores random text with GPT-2, and prints the time that a batch takes."""

import json
import sys
import time

import torch
from gpt2_model import GPT2

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = (GPT2(1001, 64, 2, 64, 1) if "--small" in sys.argv else GPT2()).to(device)
model.load_state_dict(torch.load(sys.argv[1]))
tokens = torch.randint(model.wte.num_embeddings, (4, model.wpe.num_embeddings), device=device)
model.eval()
with torch.no_grad():
    for batch in range(35):
        if batch == 5:
            started = time.perf_counter()
        logits = model(tokens[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()
print(json.dumps({"batch_ms": 1000 * (time.perf_counter() - started) / 30, "loss": loss}))
