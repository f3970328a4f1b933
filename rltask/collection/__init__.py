"""Playing a task's environments into its store, and what the task keeps beside the steps."""
