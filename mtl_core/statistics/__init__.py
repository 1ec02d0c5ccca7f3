"""Statistical methods that are independent of the task type, in NumPy."""
