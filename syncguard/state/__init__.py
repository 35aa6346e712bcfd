"""Finding all that a step reaches, saving it, and putting it back."""
