# The default model on one task alone.
tasks: [classes]
name: classes-alone
