# The published Pix2PixHD baseline, for 1024 x 1024 fields on GPUs. Set data.path to your simulations.
family: flow

model:
  width: 16
  global_blocks: 9
  enhancer_blocks: 3
  padding: reflect
  standardize: false

train:
  epochs: 3
  batch_size: 25
  eval_every_epochs: 1

optim:
  name: adam
  lr: 2.0e-4

# The published batch size and rate are per worker.
scaling:
  scale_batch: true
  scale_lr: true
