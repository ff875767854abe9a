# NeMo-Run's local executor: this machine, in the foreground.
executor: local
