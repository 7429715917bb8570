"""The workloads, and the processes that time and watch them."""
