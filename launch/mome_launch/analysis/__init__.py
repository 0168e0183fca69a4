"""`mome routes`, `compare` and `study`: reading runs, and results as tables and pages."""
