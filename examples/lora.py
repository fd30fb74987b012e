"""A LoRA fine-tune of a small pretrained model with Hugging Face's Trainer, on one or two workers.

The model learns to write like Python's own `argparse` module. This needs `pip install peft`.
Three lines differ from the plain program, and each has a comment that says how.
"""

import argparse
import inspect

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import budwood.integrations.transformers  # Added.

CONTEXT = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
parser.add_argument("--updates", type=int, default=30)


def train(config):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    tokens = tokenizer.encode(inspect.getsource(argparse), verbose=False)
    windows = [tokens[start : start + CONTEXT] for start in range(0, len(tokens), CONTEXT)]
    rows = [{"input_ids": ids, "labels": ids} for ids in windows if len(ids) == CONTEXT]
    pretrained = AutoModelForCausalLM.from_pretrained(config["model"], dtype="float32")
    model = get_peft_model(pretrained, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))
    options = TrainingArguments(
        output_dir="runs/lora-trainer",
        learning_rate=config["lr"],
        max_steps=config["updates"],
        per_device_train_batch_size=4,
        eval_strategy="steps",
        eval_steps=10,
        eval_on_start=True,
        disable_tqdm=True,
    )
    trainer = Trainer(model, options, train_dataset=rows[:-8], eval_dataset=rows[-8:])
    budwood.integrations.transformers.train(trainer)  # Was: trainer.train()


config = {"lr": 0.002, **vars(parser.parse_args())}
budwood.train(train, config, workers=(1, 2), path="runs/lora")  # Was: train(config)
