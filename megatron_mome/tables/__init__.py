"""Lookup tables, sharded by rows over the job."""
