title: descent
steps: 5
optimizer:
  lr: 0.01
