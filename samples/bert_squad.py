"""Trains BERT-large to point at an answer span, on generated passages shaped like SQuAD's."""

import argparse
import time

import torch
import torch.nn.functional as F
from bert_model import BertConfig, BertModel, init_weights, parameter_groups, warmup_linear
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLS, SEP, OPENING_WORD, CLOSING_WORD, FIRST_WORD = 101, 102, 110, 130, 200


class BertForQuestionAnswering(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.bert = BertModel(config)
        self.qa_outputs = nn.Linear(config.hidden_size, 2)
        self.apply(init_weights)

    def forward(self, input_ids, segment_ids, input_mask, start_positions=None, end_positions=None):
        hidden = self.bert(input_ids, segment_ids, input_mask)
        start_logits, end_logits = self.qa_outputs(hidden).unbind(-1)
        if start_positions is None:
            return start_logits, end_logits
        return (F.cross_entropy(start_logits, start_positions) + F.cross_entropy(end_logits, end_positions)) / 2


def make_passages(count, length, vocab_size):
    """Answers open and close with words from two small bands of the vocabulary."""
    rows, position, question = torch.arange(count), torch.arange(length), length // 12
    input_ids = torch.randint(FIRST_WORD, vocab_size, (count, length))
    start = torch.randint(question + 1, length // 2, (count,))
    end = start + torch.randint(1, 6, (count,))
    input_ids[:, 0], input_ids[:, question] = CLS, SEP
    input_ids[rows, start] = OPENING_WORD + torch.randint(20, (count,))
    input_ids[rows, end] = CLOSING_WORD + torch.randint(20, (count,))
    input_mask = (position < torch.randint(2 * length // 3, length + 1, (count, 1))).long()
    segment_ids = (position > question).long() * input_mask
    return TensorDataset(input_ids * input_mask, segment_ids, input_mask, start, end)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and short passages, for a CPU")
    parser.add_argument("--train_batch_size", type=int, default=24, help="total batch size of an update")
    parser.add_argument("--gradient_accumulation_steps", type=int, default=6)
    parser.add_argument("--examples", type=int, default=4800)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--save", help="where to write the trained weights")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if args.small:
        config, length = BertConfig(vocab_size=1000, hidden_size=64, layers=2, heads=2), 48
    else:
        config, length = BertConfig(hidden_size=1024, layers=24, heads=16), 384
    passages = make_passages(args.examples, length, config.vocab_size)
    loader = DataLoader(passages, batch_size=args.train_batch_size // args.gradient_accumulation_steps, shuffle=True)
    total_steps = args.epochs * (len(passages) // args.train_batch_size)

    model = BertForQuestionAnswering(config).to(device)
    optimizer = torch.optim.AdamW(parameter_groups(model, 0.01), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warmup_linear(total_steps))

    model.train()
    global_step, running_loss, started = 0, 0.0, time.time()
    for epoch in range(args.epochs):
        for step, batch in enumerate(loader):
            batch = tuple(t.to(device) for t in batch)
            loss = model(*batch)
            loss = loss / args.gradient_accumulation_steps
            loss.backward()
            running_loss += loss.item()
            if (step + 1) % args.gradient_accumulation_steps == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                global_step += 1
                if global_step % 10 == 0:
                    print(
                        f"step {global_step} loss {running_loss / 10:.4f} {100 * (time.time() - started):.2f} ms/step"
                    )
                    running_loss, started = 0.0, time.time()

    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
