"""Devices, memory, threads and processes: where the work runs."""
