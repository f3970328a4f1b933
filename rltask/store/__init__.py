"""Column memory, the table of trajectories, epochs, and the gather."""
