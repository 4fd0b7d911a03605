"""Python imports this as it starts, in the processes of a test that uses `brisk_children`."""

import atexit
import gc

# Collecting garbage would take a third of the time that a process needs to import JAX and exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
