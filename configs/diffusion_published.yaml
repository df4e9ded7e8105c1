# The knee prior of Krainovic, Ruschke and Heckel (2024): 4,097,666 parameters. It needs a GPU.
# Set data.path to your volumes, and data.sensitivity_path to combine their coils.
family: diffusion

model:
  width: 32
  multipliers: [1, 2, 2, 2]
  blocks_per_level: 4
  norm_groups: 32
  standardize: false
  sampler: {name: ddim, steps: 400, eta: 0.95}

data:
  as_complex: true

train:
  epochs: 200
  batch_size: 4
  eval_every_epochs: 1

optim:
  name: adam
  lr: 1.0e-4

ema:
  decay: 0.999
