"""Registration of an exported model, with its report, its result and its pages in the MLflow UI."""
