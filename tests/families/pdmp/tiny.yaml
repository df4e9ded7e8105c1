extends: ../../../configs/pdmp.yaml

model:
  horizon: 2.0
  sampler: {steps: 5, count: 100}
  eval_samples: 100
  ratios: {width: 16, blocks: 1, time_features: 4}
  flow: {transforms: 1, layers: 1, width: 16}
  vae: {latents: 2, width: 16}

train:
  steps: 40
  batch_size: 64
  eval_every_steps: 10

optim:
  lr: 2.0e-2
