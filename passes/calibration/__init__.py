"""The passes that learn the sizes of a model's values from sample inputs, which the interpreter runs."""
