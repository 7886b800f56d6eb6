"""A tiny Llama learns to count, with the Hugging Face Trainer. It has no code for resuming.

torchrun --nproc-per-node 2 hf_trainer.py
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

VOCABULARY = 128


def sequences() -> list[dict[str, torch.Tensor]]:
    starts = torch.arange(VOCABULARY)
    rows = [
        (start + stride * torch.arange(16)) % VOCABULARY for start in starts for stride in (1, 3)
    ]
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", default="outputs/hf_trainer")
    options = parser.parse_args()

    arguments = TrainingArguments(
        output_dir=options.output,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=100,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),  # or each CPU process would train by itself
        ddp_find_unused_parameters=False,
    )
    set_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
    trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=sequences())
    trainer.train()
    trainer.save_model(f"{options.output}/final")


if __name__ == "__main__":
    main()
