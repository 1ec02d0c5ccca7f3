"""The files that a run stores about its data, its settings and its predictions, and their formats."""
