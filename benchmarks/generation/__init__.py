"""Many samples of one prompt through a whole model: `python -m benchmarks.generation`."""
