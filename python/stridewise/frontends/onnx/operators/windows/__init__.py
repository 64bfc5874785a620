"""The operators that slide a window over their input."""
