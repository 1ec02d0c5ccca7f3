# An ablation of the loss weights, for `mtl tune`: five weights of `classes`, on three seeds each.
# `species` gets the rest of the weight. The rate and the tail's start are fixed, so nothing else varies.
tasks: [classes, species]
name: weight-sweep
sampler: grid
repeats: 3
tail_start: 8
search:
  weight.classes: [0.1, 0.3, 0.5, 0.7, 0.9]
