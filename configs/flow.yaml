# A narrow generator that learns 32 x 64 channel flows on one CPU core.
family: flow

model:
  width: 4
  global_blocks: 0
  enhancer_blocks: 1
  padding: replicate
  # Halves the error of the published scaling in a run this short.
  standardize: true

train:
  steps: 630
  batch_size: 8
  eval_every_steps: 70

optim:
  name: adam
  lr: 1.0e-2
  schedule: {name: cosine, warmup: 10, floor_fraction: 0.05}

ema:
  decay: 0.95
