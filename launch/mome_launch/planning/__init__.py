"""What a run will hold, send and take, worked out without allocating it."""
