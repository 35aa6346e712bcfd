"""Device-side asserts and hangs: which batch, which line, which value."""
