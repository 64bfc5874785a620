"""The graphs that `Functions` runs, each by the name of its module and function."""
