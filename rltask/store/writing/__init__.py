"""Bringing steps and trajectories in."""
