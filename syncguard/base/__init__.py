"""What every other layer builds on."""
