"""A training run: its checks, its loop, and saving and resuming. Start reading at `train.py`."""
