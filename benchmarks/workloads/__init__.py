"""Every workload, by name. To add one, write a `Workload` in a module here and list it."""

from benchmarks.workloads import lookup, totals, windows

WORKLOADS = lookup.WORKLOADS | windows.WORKLOADS | totals.WORKLOADS
