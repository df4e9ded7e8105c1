"""A small transformer that predicts the next character of Python's own help texts."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn

parser = argparse.ArgumentParser()
for name, default in {"lr": 1e-3, "weight_decay": 0.01, "dropout": 0.1, "beta1": 0.9, "beta2": 0.999}.items():
    parser.add_argument(f"--{name}", type=float, default=default)
parser.add_argument("--warmup", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()
torch.manual_seed(0)

WIDTH, CONTEXT, STEPS = 64, 32, 40
text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
pieces = text.unfold(0, CONTEXT + 1, CONTEXT)
pieces = pieces[torch.randperm(len(pieces))]
val, train = pieces[:256], pieces[256:]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.places = nn.Embedding(128, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, args.dropout, batch_first=True)
        self.blocks, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 128)
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, batch):
        hidden = self.blocks(self.characters(batch[:, :-1]) + self.places, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), batch[:, 1:].flatten())


model, steps = Model(), args.epochs * STEPS
optimizer = torch.optim.AdamW(
    model.parameters(), args.lr, (args.beta1, args.beta2), weight_decay=args.weight_decay
)
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min((step + 1) / (args.warmup * steps), (1 - step / steps) / (1 - args.warmup))
)
for epoch in range(1, args.epochs + 1):
    model.train()
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(train[torch.randint(len(train), (16,))]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        print(f"epoch {epoch}: val loss {model.eval()(val):.5f}")
    torch.save(model.state_dict(), "model.pt")
