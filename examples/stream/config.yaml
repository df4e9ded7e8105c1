family: family.py:Classifier
data: {path: shards}
train: {steps: 900, batch_size: 32}
optim:
  name: Adadelta
  lr: 1.0
  options: {rho: 0.9}
  schedule: {name: step, unit: fraction, period: 0.25, gamma: 0.7}
