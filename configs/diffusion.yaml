# A small U-Net on the embedded MRI slices. Trains in under a minute on one core.
family: diffusion

model:
  width: 16
  multipliers: [1, 2]
  blocks_per_level: 1
  norm_groups: 4
  patch_pixels: 2
  position_map: true
  output: velocity
  image_std: 1.0
  eval_min_draws: 60
  sampler: {steps: 50}

data:
  max_side_pixels: 48

train:
  steps: 1350
  batch_size: 4

optim:
  name: adam
  lr: 3.0e-3
  betas: [0.9, 0.99]
  schedule: {warmup: 50}

ema:
  decay: 0.99

loss_weights:
  image: 1.0
