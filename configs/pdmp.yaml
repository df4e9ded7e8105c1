# A small Zig-Zag model of where US airports are. Trains in seconds on one core.
family: pdmp

model:
  process: zigzag
  horizon: 5.0
  sampler: {steps: 20}
  eval_samples: 2000
  ratios: {width: 48, blocks: 2, time_features: 16}
  # Used with process: rhmc or bps.
  flow: {transforms: 2, layers: 2, width: 48}
  vae: {latents: 4, width: 48}

train:
  steps: 2700
  batch_size: 512
  eval_every_steps: 300

optim:
  lr: 2.0e-3
  weight_decay: 0.01

ema:
  decay: 0.99
