"""From a model and a text to rows of numbers. `sweep.Scorable` is all that a model needs to offer."""
