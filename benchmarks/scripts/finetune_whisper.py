"""Fine-tunes Whisper to write down the digits that a telephone's dialling tones stand for."""

import argparse

import numpy as np
import torch
from torch import nn
from transformers import WhisperForConditionalGeneration, WhisperProcessor

RATE = 16_000
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
ROWS_HZ, COLUMNS_HZ = (697, 770, 852), (1209, 1336, 1477)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai/whisper-tiny")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--seconds", type=int, default=30, help="of a clip, which has two digits a second")
parser.add_argument("--lr", type=float, default=1e-5)
args = parser.parse_args()

torch.manual_seed(0)
rng = np.random.default_rng(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
processor = WhisperProcessor.from_pretrained(args.model, language="english", task="transcribe")
model = WhisperForConditionalGeneration.from_pretrained(args.model, use_cache=False)
# The encoder takes clips of one length, with 50 positions a second.
encoder = model.get_encoder()
encoder.config.max_source_positions = 50 * args.seconds
encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[: 50 * args.seconds].clone())
model.to(device)


def dial(digits):
    t = np.arange(RATE // 2) / RATE
    tones = [np.sin(2 * np.pi * ROWS_HZ[d // 3] * t) + np.sin(2 * np.pi * COLUMNS_HZ[d % 3] * t) for d in digits]
    sound = np.concatenate([0.2 * tone * (t < rng.uniform(0.2, 0.4)) for tone in tones])
    return sound + rng.normal(0, 0.005, len(sound))


def make_batch():
    numbers = rng.integers(len(WORDS), size=(args.batch_size, 2 * args.seconds))
    features = processor.feature_extractor(
        [dial(digits) for digits in numbers], sampling_rate=RATE, max_length=RATE * args.seconds, return_tensors="pt"
    ).input_features
    texts = ["".join(f" {WORDS[digit]}" for digit in digits) for digits in numbers]
    # The model puts the first token back as it shifts the labels.
    return features, processor.tokenizer(texts, return_tensors="pt").input_ids[:, 1:]


optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)

model.train()
for step in range(1, args.steps + 1):
    features, labels = make_batch()
    loss = model(input_features=features.to(device), labels=labels.to(device)).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.6f}")
