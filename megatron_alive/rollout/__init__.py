"""The vLLM servers: starting them, generating on them, and sending them weights."""
