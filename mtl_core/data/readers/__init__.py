"""Read tables and image directories into labelled rows, without opening any image.

`sources` is the entry point. It reads each location into a `Listing`, selects the task and subject
columns, and normalizes their cells.
"""
