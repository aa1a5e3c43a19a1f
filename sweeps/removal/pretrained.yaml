# Removes a class from a fine-tuned ResNet-18. `fresh` starts again from the ImageNet weights.
name: removal-pretrained
data: {name: cifar10}
model: {backbone: resnet18, weights: imagenet, image_size: 48, projection: none}
forget:
  - classes: [truck]
budgets: {quick: 3}
methods: {fresh: {epochs: 2.7}, drop-output: {}}
search: none
