# The same GPT at three times the width, with a learning rate that is only a guess.
extends: config.yaml
model: {width: 192, dropout: 0}
train: {micro_batches: 1}
optim: {lr: 3e-4}
