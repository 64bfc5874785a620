"""Sessions: a model as stages that are compiled on demand, with the host choosing between them."""
