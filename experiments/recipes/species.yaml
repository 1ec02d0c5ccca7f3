# The default model on one task alone.
tasks: [species]
name: species-alone
