"""Times this backend beside eager and stock Inductor: `python -m benchmarks --help`."""
