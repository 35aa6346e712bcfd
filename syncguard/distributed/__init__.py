"""What several ranks must agree on."""
