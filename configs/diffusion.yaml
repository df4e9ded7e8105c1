# A small U-Net on the embedded MRI slices. Trains in under a minute on one core.
family: diffusion

model:
  width: 32
  multipliers: [1, 1]
  blocks_per_level: 1
  norm_groups: 4
  # These three are what lets so short a training draw anatomy.
  patch_pixels: 4
  position_map: true
  target: image
  eval_min_draws: 240
  sampler: {steps: 50}

data:
  max_side_pixels: 48

train:
  steps: 1620
  batch_size: 8

optim:
  name: adam
  lr: 3.0e-3
  betas: [0.9, 0.99]
  clip_norm: 1.0
  schedule: {name: cosine, warmup: 50, floor_fraction: 0.2}

ema:
  decay: 0.98

loss_weights:
  noise: 1.0
  image: 1.0

# With `target: image`, the default of `noise_mse` sees only the lowest noise, and picks blurred models.
objective: {metric: geometric_mse, mode: min}
