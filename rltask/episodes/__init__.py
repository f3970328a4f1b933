"""Trajectory and TimeStep, with frame stacks and the cuts that split an episode."""
