"""Products of a few rows by a wide weight, which take as long as reading that weight once."""
