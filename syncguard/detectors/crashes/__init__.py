"""Explains a device-side assert or an illegal access with its batch, its line and its value."""
