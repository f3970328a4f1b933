"""What rltask asks of the process and the machine: memory, forks, signals and terminals."""
