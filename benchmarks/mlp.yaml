family: mlp.py:Mlp
train: {steps: 1620, batch_size: 128}
optim: {clip_norm: 1.0, weight_decay: 0.01}
