"""Settings: their schema, the recipes that fill them, and the rules between them."""
