"""Fine-tunes a Qwen2-style model with LoRA under the Hugging Face Trainer, on generated prompts of varying lengths."""

import argparse
import random

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Qwen2Config, Trainer, TrainingArguments, set_seed

PAD, EOS, SEP, FIRST_WORD = 0, 1, 2, 10
IGNORE_INDEX = -100

QWEN_HALF_BILLION = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
TINY = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def make_examples(count, max_length, vocab_size):
    """The answer repeats the few keywords that are scattered through the prompt. Only the answer is learned."""
    examples = []
    for _ in range(count):
        length = random.randint(max_length // 8, max_length * 3 // 4)
        prompt = [random.randrange(FIRST_WORD + 50, vocab_size) for _ in range(length)]
        answer = [random.randrange(FIRST_WORD, FIRST_WORD + 50) for _ in range(max(1, length // 5))]
        for place, word in zip(sorted(random.sample(range(length), len(answer))), answer):
            prompt[place] = word
        examples.append(
            {"input_ids": prompt + [SEP] + answer + [EOS], "labels": [IGNORE_INDEX] * (length + 1) + answer + [EOS]}
        )
    return examples


def collate(examples):
    input_ids = pad_sequence([torch.tensor(e["input_ids"]) for e in examples], batch_first=True, padding_value=PAD)
    labels = pad_sequence([torch.tensor(e["labels"]) for e in examples], batch_first=True, padding_value=IGNORE_INDEX)
    return {"input_ids": input_ids, "attention_mask": input_ids.ne(PAD).long(), "labels": labels}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and short prompts, for a CPU")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--gradient-accumulation-steps", type=int, default=2)
    parser.add_argument("--examples", type=int, default=4000)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--output-dir", default="lora-output")
    parser.add_argument("--resume", help="a checkpoint folder")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--save", help="where to write the trained adapter's weights")
    args = parser.parse_args()

    set_seed(args.seed)
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    config = Qwen2Config(
        **(TINY if args.small else QWEN_HALF_BILLION), tie_word_embeddings=True, pad_token_id=PAD, use_cache=False
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if bf16 else torch.float32)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=args.rank,
        lora_alpha=2 * args.rank,
        lora_dropout=0.05,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    )
    model = get_peft_model(model, lora)
    model.print_trainable_parameters()

    max_length = 48 if args.small else 512
    training_args = TrainingArguments(
        output_dir=args.output_dir,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        gradient_checkpointing=args.gradient_checkpointing,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        lr_scheduler_type="cosine",
        warmup_steps=10,
        bf16=bf16,
        logging_steps=10,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="none",
        seed=args.seed,
    )
    trainer = Trainer(
        model=model,
        args=training_args,
        data_collator=collate,
        train_dataset=make_examples(args.examples, max_length, config.vocab_size),
        eval_dataset=make_examples(args.examples // 20, max_length, config.vocab_size),
    )
    result = trainer.train(resume_from_checkpoint=args.resume)
    print(f"training loss {result.training_loss:.4f} validation loss {trainer.evaluate()['eval_loss']:.4f}")
    if args.save:
        torch.save(get_peft_model_state_dict(model), args.save)


if __name__ == "__main__":
    main()
