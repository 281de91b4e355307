"""From a model's call to its result: judging it, running it, and writing what it returns."""
