"""A row takes a `Bench`, runs a job, asserts, and returns what it saw. `gpu.parts` lists them."""
