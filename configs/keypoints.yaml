# A narrow KeyNet that learns to follow a pusher and a block in 32 x 32 video on one CPU core.
family: keypoints

model:
  architecture: keynet
  keypoints: 16
  encoder_widths: [8, 16]
  decoder_widths: [16]
  output_pixels: [16, 16]
  heatmap_std: 0.2
  learn_heatmap_std: true
  background_bias: true
  subtract_mean: true

train:
  steps: 1800
  batch_size: 4
  eval_every_steps: 200

optim:
  name: adam
  lr: 1.0e-2

ema:
  decay: 0.98

loss_weights:
  reconstruction: 1.0
  velocity: 0.1
