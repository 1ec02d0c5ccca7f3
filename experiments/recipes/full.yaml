# Every weight of the default backbone trains, on random crops. Use a GPU.
depth: full
lr: 0.00002
augmentation: crop
epochs: 8
