family: toy.py:Toy
train: {steps: 36, batch_size: 8}
optim: {lr: 0.01}
ema: {decay: [0.5, 0.9]}
