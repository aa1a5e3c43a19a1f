# U-LiRA with 64 shadow models on a ridge head, where unlearning is exact.
name: check-ulira-exact
data: {name: cifar10}
model: {backbone: resnet18, weights: imagenet, frozen: true, image_size: 64, head: ridge}
forget: [{memorised: 500}]
budgets: {quick: 3}
search: none
methods: [exact]
audits: [recovery, ulira]
retrain: false
