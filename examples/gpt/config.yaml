family: family.py:Gpt
train: {steps: 360, batch_size: 32, micro_batches: 2}
optim:
  name: AdamW
  lr: 2e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  groups:
    no_decay: {ndim: 1, weight_decay: 0}
  clip_norm: 1.0
  clip_scope: global
  schedule: {name: cosine, unit: fraction, warmup: 0.05, floor_fraction: 0.1}
