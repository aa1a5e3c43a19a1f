# The main job on ResNet-18, reduced to fit two cores. Run it on 2,000 images from benchmarks/subset.py.
name: check-resnet18-cpu
data: {name: cifar10}
model: {backbone: resnet18, image_size: 16, train: {epochs: 6, batch_size: 32, lr: 0.03}}
forget:
  - classes: [truck]
budgets: {quick: 2}
search: {trials: 2}
methods:
  fresh: {lr_scale: 1.0}
  pulse: {}
  ga: {}
audits: {recovery: {retain_samples: 500}}
