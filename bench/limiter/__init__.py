"""The limiter on a real GPU, beside its peers. Run `python -m bench.limiter --help`."""
