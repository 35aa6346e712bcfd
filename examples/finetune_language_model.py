"""Fine-tunes a transformers language model on a text file, with the guard on (Lightning).

The loss and the guard's scalars go to one TensorBoard log: `tensorboard --logdir lightning_logs`.
"""

import argparse
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_syncguard import SyncGuard

LENGTH = 64


class LanguageModel(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        loss = self.model(input_ids=batch, labels=batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def load(name, text):
    """The model and the text's tokens. With no name or no network: a small new GPT-2, on bytes."""
    if name:
        try:
            tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
            return transformers.AutoModelForCausalLM.from_pretrained(name), tokens
        except OSError as error:
            print(f"Building from a config, because {name} did not load: {error}", file=sys.stderr)
    sizes = {"n_positions": LENGTH, "n_embd": 128, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config), list(text.encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="'' builds from a config")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="default: this script")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    model, tokens = load(arguments.model, arguments.text.read_text(encoding="utf-8"))
    if len(tokens) < LENGTH:
        parser.error(f"{arguments.text} has fewer than {LENGTH} tokens")
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH // 2)
    trainer = pl.Trainer(
        devices=1,
        max_steps=arguments.steps,
        log_every_n_steps=1,
        enable_checkpointing=False,
        logger=pl.loggers.TensorBoardLogger("."),
        callbacks=[SyncGuard()],
    )
    trainer.fit(LanguageModel(model), DataLoader(rows, batch_size=2, shuffle=True))


if __name__ == "__main__":
    main()
