"""A Lightning script that logs to W&B."""

import argparse

import lightning
import torch
from lightning.pytorch.loggers import WandbLogger
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.linear = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        return (self.linear(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--out_dir", default=".")
args = parser.parse_args()
lightning.seed_everything(0)
x = torch.randn(96, 4)
train, val = (DataLoader(TensorDataset(part, part.sum(1, keepdim=True)), 16) for part in x.split(64))
trainer = lightning.Trainer(max_epochs=3, logger=WandbLogger(save_dir=args.out_dir))
trainer.fit(Regression(args.lr), train, val)
