# The default model on both tasks, with equal weights.
tasks: [classes, species]
name: classes-and-species
