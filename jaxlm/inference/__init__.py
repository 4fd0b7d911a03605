"""Scoring, sampling and calibration for any `Model`. Nothing here imports a concrete model."""
