"""HTML reports, charts and tables, built from plain data."""
