"""Hitherto against DuckDB, Polars and pandas, with equal answers. Run `python -m benchmarks --help`."""
