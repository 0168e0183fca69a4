"""Sends the records of a run to W&B and MLflow."""
