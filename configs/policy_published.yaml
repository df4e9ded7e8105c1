# The published Gym Hopper settings. Set data.path to your demonstrations.
family: policy

model:
  chunk_steps: 4
  history_steps: 1
  width: 512
  blocks: 1
  time_features: 16
  activation: relu
  denoising_steps: 20

train:
  epochs: 200
  batch_size: 128
  eval_every_epochs: 10

optim:
  name: adamw
  lr: 1.0e-3
  weight_decay: 1.0e-6
  schedule: {name: cosine, unit: epochs, warmup: 1, floor_fraction: 0.1}

ema:
  decay: 0.995
  warmup: false
  every_steps: 10
  start_epoch: 20
