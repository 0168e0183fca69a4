"""Muon, AdamW, their groups and schedules, and the global norm."""
