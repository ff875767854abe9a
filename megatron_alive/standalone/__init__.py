"""The commands that use a run's parts outside its loop: eval, play, serve, and the first two stages of a warm-up."""
