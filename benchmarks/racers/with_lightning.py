"""A convolutional network that reads noisy copies of scikit-learn's digits."""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
defaults = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4, "dropout": 0.2, "noise": 0.1}
for name, default in defaults.items():
    parser.add_argument(f"--{name}", type=float, default=default)
args = parser.parse_args()
lightning.seed_everything(0)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [(nn.Conv2d(n, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU()) for n in (1, 48, 48)]
        head = nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(args.dropout), nn.Linear(48 * 16, 10)
        self.net = nn.Sequential(*(layer for block in blocks for layer in block), *head)

    def training_step(self, batch, index):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images + args.noise * torch.randn_like(images)), labels)

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch + 1}: val loss {self.trainer.callback_metrics['val_loss']:.5f}")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), args.lr, args.momentum, weight_decay=args.weight_decay)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float().view(-1, 1, 8, 8) / 16
images += 0.25 * torch.randn_like(images)
train = DataLoader(TensorDataset(images[:1300], digits[:1300]), 32, shuffle=True)
val = DataLoader(TensorDataset(images[1300:], digits[1300:]), 256)
lightning.Trainer(max_epochs=10, enable_progress_bar=False).fit(Classifier(), train, val)
