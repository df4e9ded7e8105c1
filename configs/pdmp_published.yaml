# The 2-D setting of Bertazzi et al. 2024. For their other processes, set model.process to rhmc or bps.
family: pdmp

model:
  process: zigzag
  horizon: 10.0
  refresh_rate: 1.0
  sampler: {steps: 100}
  eval_samples: 10000
  ratios: {width: 64, blocks: 4, time_features: 32}
  flow: {transforms: 4, layers: 8, width: 128, embedding_width: 8}
  vae: {enabled: false, latents: 16, width: 1280}

train:
  # 100 epochs of their 10,000 points.
  steps: 1000
  batch_size: 1000
  eval_every_steps: 250

optim:
  name: adamw
  lr: 2.0e-3
  weight_decay: 0.01
