"""Host copies of the latest steps, their batches and the weights, which detectors share."""
