family: family.py:Lora
train: {epochs: 3, batch_size: 16, eval_every_epochs: 1}
optim:
  lr: 5e-4
  weight_decay: 0.01
  clip_norm: 1.0
  schedule: {name: linear, unit: fraction, warmup: 0.1}
