"""What a rank does to take turns with the servers on one GPU."""
