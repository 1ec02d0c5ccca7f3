# The notebook recipe that this project grew from: a frozen ResNet-18, one shared linear layer, two heads.
# It expects the tasks `classes` and `species`, as in the demo set.
backbone: resnet18.tv_in1k
depth: neck
neck: linear
neck_width: 32
image_size: 500
normalise: false
augmentation: flip
optimizer: sgd
lr: 0.01
momentum: 0.9
schedule: step
step_epochs: 7
epochs: 20
batch_size: 16
label_smoothing: 0
hierarchy: none
precision: fp32
refit: false
weights: {classes: 0.1, species: 0.9}
