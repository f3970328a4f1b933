"""The integers that say which rows are whose: trajectories, epochs, lanes and priorities."""
