"""From a name to a model that takes RGB in 0-255 and gives probabilities."""
