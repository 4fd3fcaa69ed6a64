"""Context parallelism. `api`, `split`, `splittable`, `state` and `stretch` load without Transformers."""
