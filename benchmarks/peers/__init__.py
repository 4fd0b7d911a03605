"""The races of the `peers` study, one file for each peer."""
