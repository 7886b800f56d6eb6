"""Trains a language model in the manner of transformers' `run_clm.py`. It knows nothing of Regrow.

It takes the Trainer's own flags. `--kills` has it send itself real signals, at moments that it
draws from a seed.
"""

import json
import os
import random
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import datasets
import torch
from transformers import (
    AutoModelForCausalLM,
    EarlyStoppingCallback,
    GPT2Config,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

VOCABULARY, BLOCK = 256, 8
RANK = int(os.environ.get("RANK", "0"))
CLOCK, TIMERS = {"step": 0.02}, []


class Settings:
    decay = 0.1


@dataclass
class Options:
    notes: str  # a folder for what the test reads
    model_name_or_path: str | None = None
    samples: int = 45
    streaming: bool = False
    lora: bool = False
    sft: bool = False
    resumes: bool = True
    patience: int = 100
    kills: str = "[]"  # each has a rank, what to kill, an event, a step and a seed
    wait_at: str = "{}"  # by step, the world size for which the steps slow down until it comes


def note(options, kind, **facts):
    with Path(options.notes, f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"rank": RANK, **facts}) + "\n")


def collate(rows):
    """Replaces tokens at random. The first names the sample."""
    ids = torch.tensor([row["input_ids"] for row in rows])
    ids[:, 1:][torch.rand(len(ids), BLOCK - 1) < 0.2] = 0
    return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}


def text(count):
    rows = [[(at + at % 3 * i) % VOCABULARY for i in range(BLOCK)] for at in range(count)]
    return datasets.Dataset.from_dict({"input_ids": rows})


class Averages(TrainerCallback):
    """Keeps plain attributes, as users' callbacks do."""

    def __init__(self):
        self.epochs, self.losses, self.weights = 0, [], {}

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1
        Settings.decay += 0.01

    def on_step_end(self, args, state, control, model, **_):
        for name, weight in model.named_parameters():
            if weight.requires_grad and weight.numel() < 2**19:
                self.weights.setdefault(name, weight.detach().clone()).lerp_(
                    weight.detach(), Settings.decay
                )

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            self.losses.append(logs["loss"])


class Kills(TrainerCallback):
    """Notes each step, and kills a worker or its node within a step's time of an event."""

    def __init__(self, options):
        self.options = options

    def strike(self, event, step=None):
        for timer, began in TIMERS:
            if step is None or step > began + 1:
                timer.join()
        for number, kill in enumerate(json.loads(self.options.kills)):
            fired = Path(self.options.notes, f"fired-{number}")
            if (kill["rank"], kill["at"], kill.get("step")) != (
                RANK,
                event,
                step,
            ) or fired.exists():
                continue
            seconds = random.Random(kill["seed"]).random() * CLOCK["step"] if "seed" in kill else 0
            timer = threading.Timer(seconds, self.kill, [kill, fired])
            TIMERS.append((timer, step))
            timer.start()
            if not seconds:
                timer.join()

    def kill(self, kill, fired):
        fired.touch()
        if kill["do"] == "kill-node":
            os.killpg(0, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def on_step_begin(self, args, state, control, **_):
        CLOCK["began"] = time.monotonic()
        note(self.options, "steps", step=state.global_step + 1, size=args.world_size)
        self.strike("step", state.global_step + 1)
        waits = json.loads(self.options.wait_at).items()
        sizes = [size for step, size in waits if int(step) <= state.global_step]
        time.sleep(0.5 if sizes and sizes[-1] != args.world_size else 0)

    def on_step_end(self, args, state, control, **_):
        CLOCK["step"] = 1.5 * (time.monotonic() - CLOCK["began"])

    def on_prediction_step(self, args, state, control, **_):
        self.strike("evaluation", state.global_step)


def make_model(options):
    if options.model_name_or_path:
        model = AutoModelForCausalLM.from_pretrained(options.model_name_or_path, is_decoder=True)
    else:
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": BLOCK}
        config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
        model = AutoModelForCausalLM.from_config(config)
    if options.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    return model


def make_trainer(options, arguments, **parts):
    if not options.sft:
        return Trainer(args=arguments, **parts)
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTTrainer

    words = Tokenizer(models.WordLevel({str(at): at for at in range(VOCABULARY)}, unk_token="0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    return SFTTrainer(args=arguments, processing_class=tokenizer, **parts)


def main():
    options, arguments = HfArgumentParser(
        (Options, TrainingArguments)
    ).parse_args_into_dataclasses()
    last_checkpoint = None
    if options.resumes and Path(arguments.output_dir).is_dir():
        last_checkpoint = get_last_checkpoint(arguments.output_dir)
        if last_checkpoint is None and len(os.listdir(arguments.output_dir)) > 0:  # noqa: PTH208
            raise ValueError(f"Output directory ({arguments.output_dir}) exists and is not empty.")

    set_seed(arguments.seed)
    data = text(options.samples)
    if options.streaming:
        data = data.to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=8)
    averages, kills = Averages(), Kills(options)
    stopping = [EarlyStoppingCallback(options.patience)] if arguments.metric_for_best_model else []
    trainer = make_trainer(
        options,
        arguments,
        model=(model := make_model(options)),
        train_dataset=data,
        eval_dataset=text(7),
        data_collator=collate,
        callbacks=[kills, averages, *stopping],
    )

    def note_samples(module, args, kwargs):
        if module.training:
            step, seen = trainer.state.global_step + 1, kwargs["input_ids"][:, 0].tolist()
            note(options, "samples", step=step, seen=seen)
            Path(arguments.output_dir, "train.log").touch()

    def save_model(*args, **kwargs):
        Trainer.save_model(trainer, *args, **kwargs)  # a checkpoint's first file
        kills.strike("save", trainer.state.global_step)

    model.register_forward_pre_hook(note_samples, with_kwargs=True)
    trainer.save_model = save_model
    result = trainer.train(resume_from_checkpoint=last_checkpoint)
    kills.strike("end")
    scores = trainer.evaluate()
    if trainer.is_world_process_zero():
        history = [*trainer.state.log_history, result.metrics, scores]
        untimed = [
            {key: one for key, one in entry.items() if not key.endswith(("runtime", "second"))}
            for entry in history
        ]
        outcome = {"model": model.state_dict(), "history": untimed, "callback": vars(averages)}
        torch.save(outcome, Path(options.notes, "result.pt"))


if __name__ == "__main__":
    main()
