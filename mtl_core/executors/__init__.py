"""Executors that run calls in this thread, in other threads, in processes or on a Ray cluster."""
