"""Places where Python waits for the GPU, and whether a wait holds the program together."""
