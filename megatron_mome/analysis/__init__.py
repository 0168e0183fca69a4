"""What a model has learned: which tokens are alike, and how it routes."""
