family: diffusion
model:
  width: 8
  multipliers: [1]
  blocks_per_level: 1
  norm_groups: 2
  eval_min_draws: 10
  sampler: {steps: 4, count: 3}
data: {max_side_pixels: 8}
train: {steps: 40, batch_size: 8}
optim: {lr: 0.01}
ema: {decay: [0.5, 0.8]}
