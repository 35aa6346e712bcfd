"""Lists the lines at which Python waits for the GPU, and tests whether each hides a race."""
