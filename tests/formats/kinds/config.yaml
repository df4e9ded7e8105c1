family: family.py:Plain
train: {steps: 18, batch_size: 16}
optim: {lr: 3e-3}
ema: {decay: 0.9}
loss_weights: {mse: 1, size: 0}
