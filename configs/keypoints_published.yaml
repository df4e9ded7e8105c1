# The best model of Cramer et al. 2024, for 256 x 256 video on a GPU. Set data.path to your recording.
# For their other networks, set model.architecture to basic or dsae.
family: keypoints

model:
  architecture: keynet
  output_pixels: [64, 64]
  heatmap_std: 0.1
  learn_heatmap_std: true
  background_bias: true

train:
  epochs: 500
  batch_size: 32
  drop_last: true
  eval_every_epochs: 1

optim:
  name: adam
  lr: 1.0e-3

loss_weights:
  reconstruction: 1.0
  velocity: 0.1
