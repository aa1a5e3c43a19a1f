# PULSE on a frozen vision transformer, as in Table 12 of its paper, which uses the far larger ViT-B/16.
name: check-vit
data: {name: cifar10}
model:
  backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k
  weights: imagenet
  frozen: true
  neck: 256
  train: {epochs: 10, optimizer: adam, lr: 1e-3, batch_size: 256}
forget:
  - each_class: [airplane, cat, dog]
budgets: {quick: 3}
search: {trials: 8, requests: 1}
methods: [pulse]
audits: []
