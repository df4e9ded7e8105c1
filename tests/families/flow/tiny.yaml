extends: ../../../configs/flow.yaml

model:
  width: 2
  enhancer_blocks: 0

train:
  steps: 40
  batch_size: 4
  eval_every_steps: 20

optim:
  lr: 3.0e-2
  schedule: {warmup: 0}
