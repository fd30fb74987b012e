"""The loop of `training.py` as a Lightning module and as a Trainer, on elastic workers."""

import sys

from torch import nn
from torch.utils.data import DataLoader

import budwood as bw
from benchmarks.tools.training import (
    BATCH,
    UPDATES,
    UPDATES_IN_AN_EPOCH,
    Rows,
    is_first_worker,
    make_model_and_optimizer,
    start_logging,
    train_on_rows,
)

EPOCHS = UPDATES // UPDATES_IN_AN_EPOCH


def with_lightning(workers):
    import lightning

    from budwood.integrations.lightning import fit

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.sgd = make_model_and_optimizer()

        def training_step(self, batch):
            images, labels = batch
            return nn.functional.cross_entropy(self.layers(images), labels)

        def configure_optimizers(self):
            return self.sgd

    def train(config, data):
        after_update = start_logging(is_first_worker)

        class LogUpdates(lightning.Callback):
            def on_train_batch_end(self, trainer, *_):
                after_update(trainer.global_step - 1)

        trainer = lightning.Trainer(
            max_epochs=EPOCHS,
            accelerator="cpu",
            callbacks=[LogUpdates()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        fit(trainer, Classifier(), DataLoader(data, BATCH, shuffle=True, collate_fn=tuple))

    train_on_rows(train, workers)


def with_trainer(workers):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from budwood.integrations import transformers as integration

    class Classifier(nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def forward(self, images, labels):
            return {"loss": nn.functional.cross_entropy(self.layers(images), labels)}

    def collate(tensors):
        images, labels = tensors
        return {"images": images, "labels": labels}

    def train(config, data):
        after_update = start_logging(is_first_worker)

        class LogUpdates(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                after_update(state.global_step - 1)

        layers, optimizer = make_model_and_optimizer()
        options = TrainingArguments(
            output_dir=str(bw.context().dir),
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            eval_strategy="epoch",
            save_strategy="no",
            logging_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = Trainer(
            Classifier(layers),
            options,
            data_collator=collate,
            train_dataset=data,
            # A step is an evaluation, so there must be one. A single batch takes next to no time.
            eval_dataset=Rows(*data[:BATCH]),
            callbacks=[LogUpdates()],
            optimizers=(optimizer, None),
        )
        integration.train(trainer)

    train_on_rows(train, workers)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
