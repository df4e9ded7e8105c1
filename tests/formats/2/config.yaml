family: family.py:MyFamily
model: {width: 64}
train: {steps: 1800, batch_size: 64}
optim: {lr: 3e-3}
ema: {decay: 0.99}
loss_weights: {mse: 1, mae: 0}
