# A small Zig-Zag model of where US airports are. Trains in about half a minute on one core.
family: pdmp

model:
  process: zigzag
  horizon: 4.0
  sampler: {steps: 16}
  eval_samples: 4000
  ratios: {width: 48, blocks: 2, time_features: 16}
  # Used with process: rhmc or bps.
  flow: {transforms: 2, layers: 2, width: 48}
  vae: {latents: 4, width: 48}

train:
  steps: 5400
  batch_size: 512
  eval_every_steps: 600

optim:
  lr: 2.0e-3
  weight_decay: 0.01
  schedule: {name: cosine, floor_fraction: 0.1}

ema:
  decay: 0.99
