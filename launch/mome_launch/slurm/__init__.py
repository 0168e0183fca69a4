"""Batch jobs: their scripts, their submission, and what each node runs."""
