"""Starting and stopping a run's processes, on one machine or on Slurm."""
