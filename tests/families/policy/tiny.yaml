extends: ../../../configs/policy.yaml

model:
  width: 32
  rollout: {episodes: 2, max_steps: 12}

data:
  max_trajectories: 10

train:
  steps: 40
  batch_size: 64
  eval_every_steps: 20

optim:
  schedule: {warmup: 0}
