"""What the tests share: tiny models, a plain reference trainer, and ways to run the command."""
