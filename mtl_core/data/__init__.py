"""The data layer: from tables and directories to validated, labeled and split images."""
