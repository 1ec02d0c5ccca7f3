"""The `mtl` command line: it parses options, calls the API and prints the result."""
