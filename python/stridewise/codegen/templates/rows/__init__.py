"""A group of threads for each row: reductions, norms, softmax and scans."""
