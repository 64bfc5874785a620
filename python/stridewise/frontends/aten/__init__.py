"""Imports the nodes of PyTorch's ATen graphs. Everything here needs torch."""
