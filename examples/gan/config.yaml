family: family.py:Gan
train: {steps: 1800, batch_size: 128}
optim: {name: adam, lr: 1e-3, betas: [0.5, 0.999]}
